"""Jobs whose model is in a bucket, with a proxy for each pod that counts what the S3 server sends it."""

import json
from contextlib import ExitStack

from tests.kit import gang
from tests.kit.http_proxy import HttpProxy
from tests.kit.servers import new_bucket
from tunelet_api.spec import Storage
from tunelet_sidecar.storage import open_store


class Bucket:
    """A new bucket, with a copy of a model in `model/`."""

    def __init__(self, endpoint, model_dir):
        self.endpoint = endpoint
        self.store = open_store(f"s3://{new_bucket(endpoint)}", Storage(endpoint=endpoint))
        for path in model_dir.iterdir():
            self.store.upload(path, f"model/{path.name}")
        self.model = self.store.uri("model")
        self.sections = {"output": {"uri": self.store.uri("out")}, "storage": {"endpoint": endpoint}}

    def bytes_in(self, folder):
        return sum(self.store.sizes(folder).values())

    def download(self, folder, target):
        for name in self.store.sizes(folder):
            self.store.download(f"{folder}/{name}", target / name)
        return target

    def run(self, folder, data, before=None, **sections):
        """Runs a job. Returns the bytes of `model` and `checkpoints` that each pod has fetched before the export."""
        sections = self.sections | {"checkpoint": {"export": "final"}, "training": gang.TRAINING} | sections
        pods = gang.work_dirs(folder, self.model, data, sections)
        with ExitStack() as stack:
            proxies = [stack.enter_context(HttpProxy(self.endpoint)) for _ in pods]
            for work, proxy in zip(pods, proxies, strict=True):
                job = json.loads(work.placement.job_file.read_text())
                job["spec"]["storage"]["endpoint"] = proxy.endpoint
                work.placement.job_file.write_text(json.dumps(job))
            gang.stage_and_launch(pods, before)
            fetched = [{part: proxy.fetched(f"/{part}/") for part in ("model", "checkpoints")} for proxy in proxies]
            gang.publish(pods)
        return fetched
