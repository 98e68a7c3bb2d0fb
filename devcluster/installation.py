"""Tunelet and an S3 server on a cluster, and the handles that tests and benchmarks use on them.

It goes through kubectl and helm alone, with one explicit kubeconfig, so any cluster will do.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from huggingface_hub import snapshot_download

from devcluster.cluster import Cluster, tools
from devcluster.commands import DevclusterError

CHECKOUT = Path(__file__).resolve().parent.parent
NAMESPACE = "tunelet-test"
BUCKET = "tunelet"
# As in s3.yaml.
ACCESS_KEY = "throwaway-access-key"
SECRET_KEY = "throwaway-secret-key"
STORAGE = {"endpoint": f"http://s3.{NAMESPACE}:9000", "secretName": "s3"}
OUTPUT_PREFIX = f"s3://{BUCKET}/jobs"


class Client:
    """Runs kubectl and helm with one explicit kubeconfig, in the tests' namespace."""

    def __init__(self, kubeconfig: Path, cache: Path) -> None:
        # helm also takes a context, a server and credentials from variables of its own.
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("HELM_KUBE")}
        self.environment |= {"KUBECONFIG": str(kubeconfig), "KUBECACHEDIR": str(cache)}
        if not (shutil.which("kubectl") and shutil.which("helm")):
            self.environment["PATH"] += f"{os.pathsep}{tools()}"

    def start(self, program: str, *arguments: str) -> subprocess.Popen[str]:
        """Starts kubectl or helm in the background, with pipes for all three streams."""
        command = [program, "--namespace", NAMESPACE, *arguments]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, env=self.environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True)

    def run(self, program: str, *arguments: str, stdin: str = "") -> str:
        """Runs kubectl or helm and returns its output. A failure raises `DevclusterError`, with its stderr."""
        with self.start(program, *arguments) as process:
            output, errors = process.communicate(stdin)
        if process.returncode:
            raise DevclusterError(f"{program} {' '.join(arguments)}: {errors.strip()}")
        return output

    def kubectl(self, *arguments: str) -> str:
        return self.run("kubectl", *arguments)

    def apply(self, manifest: dict[str, Any], *options: str) -> str:
        """Applies one Kubernetes object, and returns kubectl's output."""
        return self.run("kubectl", "apply", "--filename=-", *options, stdin=json.dumps(manifest))

    def evict(self, pod: str) -> None:
        """Evicts a pod through the Eviction API, as `kubectl drain` does."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod, "namespace": NAMESPACE}}
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod}/eviction"
        self.run("kubectl", "create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))

    def upgrade(self, *values: str, chart: Path = CHECKOUT / "charts/tunelet") -> None:
        """Upgrades the Helm release with those `--set` values, and waits for the rollout."""
        options = (f"--set={value}" for value in values)
        self.run("helm", "upgrade", "tunelet-test", str(chart), "--reuse-values", *options, "--wait", "--timeout=5m")

    def leader(self) -> str:
        """Returns the name of the operator pod that holds the leader election Lease, or an empty string."""
        return str(self.get("lease", "tunelet-test-operator")["spec"].get("holderIdentity", ""))

    def get(self, *arguments: str) -> Any:
        """Returns the parsed JSON of `kubectl get`."""
        return json.loads(self.kubectl("get", *arguments, "--output=json"))


class Installation:
    """A cluster with Tunelet on it, and its bucket as the host reaches it."""

    def __init__(self, client: Client, s3_port: int) -> None:
        self.client = client
        self.endpoint = f"http://127.0.0.1:{s3_port}"
        self.s3 = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            region_name="us-east-1",
            config=Config(proxies={}),
        )

    def put(self, source: Path, key: str) -> str:
        """Uploads a file, or the files directly in a folder, and returns the URI."""
        if source.is_dir():
            for path in sorted(source.iterdir()):
                if path.is_file():
                    self.s3.upload_file(str(path), BUCKET, f"{key}/{path.name}")
        else:
            self.s3.upload_file(str(source), BUCKET, key)
        return f"s3://{BUCKET}/{key}"

    def put_model(self, repo: str, key: str) -> str:
        """Uploads a model from Hugging Face, which the throwaway cluster's pods cannot reach, and returns the URI."""
        patterns = ["*.json", "*.txt", "*.safetensors"]
        folder = snapshot_download(repo, allow_patterns=patterns, ignore_patterns=["*/*"])
        return self.put(Path(folder), key)

    def pull(self, uri: str, target: Path) -> Path:
        """Downloads the files under a URI into a new folder, and returns that folder."""
        prefix = uri.removeprefix(f"s3://{BUCKET}/") + "/"
        target.mkdir(parents=True)
        for item in self.s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]:
            self.s3.download_file(BUCKET, item["Key"], str(target / item["Key"].removeprefix(prefix)))
        return target


@contextmanager
def installed(cluster: Cluster) -> Iterator[Installation]:
    """Installs the chart and the S3 server. Both stay when the block ends; `uninstall` removes them."""
    with tempfile.TemporaryDirectory() as cache:
        client = Client(cluster.kubeconfig, Path(cache))
        server = Path(__file__).with_name("s3.yaml").read_text(encoding="utf-8").replace("S3_IMAGE", cluster.s3_image)
        client.run("kubectl", "apply", "--filename=-", stdin=server)
        images = f"operator.image={cluster.operator_image},trainer.image={cluster.trainer_image}"
        chart = str(CHECKOUT / "charts/tunelet")
        defaults = json.dumps({"outputPrefix": OUTPUT_PREFIX, "storage": STORAGE})
        values = (f"--set={images}", f"--set-json=jobDefaults={defaults}")
        client.run("helm", "upgrade", "--install", "tunelet-test", chart, *values, "--wait", "--timeout=5m")
        client.kubectl("rollout", "status", "deployment/s3", "--timeout=5m")
        with _forwarded_s3_port(client) as port:
            installation = Installation(client, port)
            if not installation.s3.list_buckets()["Buckets"]:
                installation.s3.create_bucket(Bucket=BUCKET)
            yield installation


@contextmanager
def _forwarded_s3_port(client: Client) -> Iterator[int]:
    with client.start("kubectl", "port-forward", "--address=127.0.0.1", "service/s3", ":9000") as forward:
        try:
            assert forward.stdout
            match = re.search(r":(\d+) ->", forward.stdout.readline())
            if not match:
                raise DevclusterError(f"kubectl port-forward: {forward.communicate()[1]}")
            for stream in (forward.stdout, forward.stderr):  # It logs each connection, and a full pipe blocks it.
                threading.Thread(target=list, args=(stream,), daemon=True).start()
            yield int(match[1])
        finally:
            forward.terminate()


def uninstall(client: Client) -> None:
    """Removes the release and the tests' namespace. The CRD stays, as it does after any `helm uninstall`."""
    client.run("helm", "uninstall", "tunelet-test")
    client.kubectl("delete", "namespace", NAMESPACE, "--timeout=5m")
