"""Times a pod's uploads and downloads against s5cmd and rclone, with MinIO behind a proxy that adds latency.

    python -m benchmarks.transfers

Every file is in /dev/shm, so that the disk limits nobody. That takes 5 GB of memory.
"""

# mypy: allow-untyped-calls

import multiprocessing
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import devcluster
from tests.kit import installs, servers
from tests.kit.parts import until
from tests.kit.work import output_lock, work_dir
from tunelet_api.placement import PROGRAMS
from tunelet_api.spec import Spec, Storage
from tunelet_api.stored import CLAIM
from tunelet_pod.malloc import limit_arenas
from tunelet_pod.mounts import ByteRange, files_in
from tunelet_pod.range_socket import mount_from_sidecar
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output.records import encode
from tunelet_sidecar.stage.model_files import fetch_model
from tunelet_sidecar.storage import open_store

ROUNDS = 3
FILES = 4
FILE_BYTES = 512 * 2**20
TENSOR_BYTES = 32 * 2**20
LATENCY_SECONDS = 0.03
STEP = 1


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """Of the client's processes, without the server and the proxy."""
    peak_bytes: int


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


def peak_bytes(pid: int) -> int:
    """Returns a running process's peak resident memory."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def measure(transfer: Callable[[], object], process: psutil.Process, *others: psutil.Process) -> Cost:
    """Times a transfer. The CPU time is that of all the processes, and the memory that of the first."""
    cpu_before = sum(map(cpu_seconds, (process, *others)))
    started = time.perf_counter()
    transfer()
    seconds = time.perf_counter() - started
    return Cost(seconds, sum(map(cpu_seconds, (process, *others))) - cpu_before, peak_bytes(process.pid))


def run_peer(*command: str | Path) -> Cost:
    """Times a program. Its memory is polled, because `wait4` would report the peak of this process."""
    started = time.perf_counter()
    pid = os.posix_spawn(command[0], command, os.environ)
    peak = 0
    while True:
        ended, status, usage = os.wait4(pid, os.WNOHANG)
        if ended:
            break
        peak = max(peak, psutil.Process(pid).memory_info().rss)
        time.sleep(0.02)
    if status:
        raise RuntimeError(f"{command[0]} failed")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak)


def in_new_process(function: Callable[..., Cost], *arguments: Any) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def download_whole(spec: Spec, target: Path) -> Cost:
    """Downloads the model as `stage` does for `model.cache`."""
    limit_arenas()
    return measure(lambda: fetch_model(spec, target, None, weights=True), psutil.Process())


def read_by_range(work: WorkDir, folder: Path, sidecar: psutil.Process) -> Cost:
    """Reads a mounted folder through the sidecar, a tensor at a time, as a trainer with one rank does."""
    from tunelet_model.range_reader import ALONE, RangeReader  # Here, so that `download_whole` runs without torch.

    def read() -> None:
        files = {name: file for name, file in files_in(folder).items() if file.size == FILE_BYTES}
        assert len(files) == FILES
        ranges = [part for name in files for part in ByteRange(name, 0, FILE_BYTES).split(TENSOR_BYTES)]
        reader = RangeReader(files)
        with reader.reading_ahead(ranges, ALONE):
            for byte_range in ranges:
                reader.read(byte_range)

    mount_from_sidecar(work)
    return measure(read, sidecar, psutil.Process())


@dataclass(frozen=True)
class Setup:
    """A bucket, and a local model whose files are links to one file of random bytes."""

    root: Path
    bucket: str
    endpoint: str

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def sections(self) -> dict[str, Any]:
        return {
            "model": {"uri": f"s3://{self.bucket}/model"},
            "output": {"uri": f"s3://{self.bucket}/out"},
            "checkpoint": {"export": "final"},
            "storage": {"endpoint": self.endpoint},
        }

    def write_model(self) -> None:
        self.model.mkdir()
        (self.model / "config.json").write_text("{}")
        (self.root / "weights").write_bytes(os.urandom(FILE_BYTES))
        for index in range(FILES):
            (self.model / f"model-{index}.safetensors").hardlink_to(self.root / "weights")

    def empty_bucket(self) -> None:
        store = open_store(f"s3://{self.bucket}", Storage(endpoint=self.endpoint))
        for key in store.sizes(""):
            store.delete(key)
        trash = self.root / "data/.minio.sys/tmp/.trash"  # MinIO would free it minutes later.
        for path in trash.iterdir():
            shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.root) as folder:
            yield Path(folder)

    @contextmanager
    def sidecar(self, resume_step: int = 0) -> Iterator[tuple[WorkDir, psutil.Process]]:
        """Starts the sidecar's program on a staged work directory."""
        with self.scratch() as folder:
            work = work_dir(folder / "work", **self.sections)
            work.mark_staged(work.staged.model_copy(update={"resume_step": resume_step}))
            work = WorkDir(work.placement)
            open_store(work.job.spec.output.uri, work.job.spec.storage).write(CLAIM, encode(output_lock(work.job.spec)))
            environment = dict(os.environ) | work.placement.environment()
            with subprocess.Popen([sys.executable, *PROGRAMS["sidecar"]], env=environment) as process:
                try:
                    until(work.ranges_socket.exists, "the sidecar", 60)
                    yield work, psutil.Process(process.pid)
                finally:
                    process.kill()


def peers(setup: Setup) -> Iterator[tuple[str, str, Cost]]:
    """Uploads and downloads the model with each peer. The last one's copy stays in the bucket."""
    programs = installs.copying_tools()
    s5cmd = (programs / "s5cmd", "--log", "error", "--endpoint-url", setup.endpoint, "cp")
    rclone = (programs / "rclone", "copy", "--config", os.devnull, "--ignore-checksum", "--s3-disable-checksum")
    rclone_options = ("--s3-endpoint", setup.endpoint, "--s3-chunk-size=16M", "--s3-upload-concurrency=8")
    commands: dict[str, tuple[str | Path, ...]] = {
        "rclone": (*rclone, *rclone_options, "--multi-thread-streams=8"),
        "s5cmd": s5cmd,
    }
    for name, command in commands.items():
        remote = f":s3:{setup.bucket}/model/" if name == "rclone" else f"s3://{setup.bucket}/model/"
        setup.empty_bucket()
        yield "upload", name, run_peer(*command, f"{setup.model}/", remote)
        with setup.scratch() as target:
            cost = run_peer(*command, remote if name == "rclone" else f"{remote}*", f"{target}/")
            assert sum(path.stat().st_size for path in target.glob("*.safetensors")) == FILES * FILE_BYTES
        yield "fetch", name, cost


def upload_checkpoint(setup: Setup, work: WorkDir) -> None:
    """Puts shards in the outbox, and waits until the sidecar has committed them."""
    held = work.held / work.waiting_checkpoint(STEP).name
    held.mkdir(parents=True)
    for index in range(FILES):
        (held / f"__{index}_0.distcp").hardlink_to(setup.root / "weights")
    work.release_held()
    until(lambda: not work.waiting_checkpoints(), "the upload", 120, pause=0.02)


def tunelet(setup: Setup) -> Iterator[tuple[str, str, Cost]]:
    """Fetches the model that is in the bucket, then uploads a checkpoint of its size and fetches that."""
    with setup.sidecar() as (work, sidecar):
        with setup.scratch() as target:
            yield "fetch", "Tunelet, whole files", in_new_process(download_whole, work.job.spec, target)
        yield "fetch", "Tunelet, a model by range", read_by_range(work, work.staged.model_dir, sidecar)
    setup.empty_bucket()
    with setup.sidecar() as (work, sidecar):
        yield "upload", "Tunelet, a checkpoint", measure(partial(upload_checkpoint, setup, work), sidecar)
    with setup.sidecar(resume_step=STEP) as (work, sidecar):
        yield "fetch", "Tunelet, a checkpoint by range", read_by_range(work, work.resume, sidecar)


def serve_proxy(endpoint: str, addresses: "multiprocessing.Queue[str]") -> None:
    proxy = servers.Proxy(endpoint, LATENCY_SECONDS)
    addresses.put(proxy.endpoint)
    time.sleep(3600)


@contextmanager
def slow_store(root: Path) -> Iterator[Setup]:
    """Starts MinIO, and the proxy in a process of its own."""
    context = multiprocessing.get_context("spawn")
    addresses: multiprocessing.Queue[str] = context.Queue()
    with servers.minio(devcluster.tools() / "minio", root) as endpoint:
        proxy = context.Process(target=serve_proxy, args=(endpoint, addresses), daemon=True)
        proxy.start()
        try:
            yield Setup(root, servers.new_bucket(endpoint), addresses.get(timeout=60))
        finally:
            proxy.kill()


def use_own_credentials() -> None:
    """Replaces the user's logins with keys for the benchmark's MinIO."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "RCLONE_"))]:
        del os.environ[name]
    user = secrets.token_hex(8)
    password = secrets.token_hex(16)
    os.environ |= {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password, "AWS_REGION": "us-east-1"}
    os.environ |= {"AWS_CONFIG_FILE": os.devnull, "AWS_EC2_METADATA_DISABLED": "true"}
    os.environ |= {"RCLONE_S3_ACCESS_KEY_ID": user, "RCLONE_S3_SECRET_ACCESS_KEY": password}
    os.environ["RCLONE_S3_PROVIDER"] = "Minio"


def print_table(direction: str, costs: dict[str, list[Cost]]) -> None:
    """Prints the medians, and the highest peak. The ratio is to the peer with the best median, within each round."""
    peer_names = [name for name in costs if not name.startswith("Tunelet")]
    best = costs[min(peer_names, key=lambda name: statistics.median(cost.seconds for cost in costs[name]))]
    print(f"\n| {direction} | MB/s | of the fastest peer | CPU seconds | peak memory |\n|---|---|---|---|---|")
    for name, rounds in costs.items():
        speed = FILES * FILE_BYTES / statistics.median(cost.seconds for cost in rounds) / 1e6
        ratios = [peer.seconds / cost.seconds for peer, cost in zip(best, rounds, strict=True)]
        ratio = f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})"
        cpu = statistics.median(cost.cpu_seconds for cost in rounds)
        peak = max(cost.peak_bytes for cost in rounds) / 1e6
        print(f"| {name} | {speed:.0f} | {ratio} | {cpu:.1f} | {peak:.0f} MB |")


def main() -> None:
    """Prints a table for each direction."""
    use_own_credentials()
    costs: dict[str, dict[str, list[Cost]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root, slow_store(Path(root)) as setup:
        setup.write_model()
        for _ in range(ROUNDS):
            for transfers in (peers, tunelet):
                for direction, name, cost in transfers(setup):
                    print(direction, name, cost, file=sys.stderr)
                    costs[direction][name].append(cost)
    for direction, by_name in costs.items():
        print_table(direction, by_name)


if __name__ == "__main__":
    main()
