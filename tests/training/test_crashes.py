"""Jobs of two pods under faults at seeded random moments. `make test-crashes` has at least 300.

Each attempt is a `tunelet run` with all its programs, its work directories on a tmpfs, and its output on MinIO. The
faults are seeded, but what a process is doing at the moment of one depends on the machine.
"""

import hashlib
import itertools
import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from tests.kit import gang, results
from tests.kit.forked import Run, run_job
from tests.kit.local import write_job
from tests.kit.servers import Proxy, new_bucket

SEED = int(os.environ.get("TUNELET_SEED", "0"))
NODES = 2
STEPS = 24
SECTIONS = {
    "data": {"validationFraction": 0.2},
    "evaluation": {"everySteps": 5, "keepBest": True},
    "training": gang.TRAINING | {"maxSteps": STEPS, "globalBatchSize": 4},
}
SILENT_SECONDS = 90


class Fault(NamedTuple):
    weight: int
    """How often it is injected, relative to the others."""
    ending: str | None
    """How the last line of an attempt that it ends begins."""
    always_ends: bool = True


# The five programs are killed with SIGKILL. An eviction is SIGTERM to all pods.
FAULTS = {
    "stage": Fault(1, "error: Crashed: stage ended with code -9"),
    "launcher": Fault(1, "error: Crashed: trainer ended with code -9"),
    "torchrun": Fault(1, "error: Crashed: torchrun ended with code -9"),
    "worker": Fault(1, "error: Crashed: Rank "),
    "sidecar": Fault(2, None, always_ends=False),
    "eviction": Fault(1, "Stopped. "),
    "full disk": Fault(1, "error: OutOfDisk: ", always_ends=False),
    "store outage": Fault(2, "error: StorageUnavailable: ", always_ends=False),
}
FAULT_COUNT = int(os.environ.get("TUNELET_FAULTS", len(FAULTS)))


def as_attempt(number):
    """All attempts have one owner, as on a cluster."""
    from tunelet_cli.local import run

    placements = run.placements
    update = {"owner": "soak", "attempt": number}
    run.placements = lambda *arguments: [one.model_copy(update=update) for one in placements(*arguments)]


class Attempt:
    """Injects faults into one `Run`."""

    def __init__(self, run, line):
        self._run = run
        self._line = line
        self._outage_ends = 0
        self._full_disk_ends = 0
        self._filler = None
        self.injected = []

    def wait(self, condition=lambda: False):
        """Returns whether the condition came true before the attempt ended. Faults that last are ended meanwhile."""
        log = None
        last_output = 0
        while self._run.process.is_alive():
            now = time.monotonic()
            self._line.is_cut = now < self._outage_ends
            if self._filler and now > self._full_disk_ends:
                with suppress(OSError):
                    self._filler.unlink()
                self._filler = None
            if condition():
                return True
            if log != self._run.log:
                log = self._run.log
                last_output = now
            assert now < last_output + SILENT_SECONDS, f"stuck after {self.injected}:\n{log}"
            time.sleep(0.03)
        self._line.is_cut = False
        return False

    def inject(self, rng, faults):
        """Injects the first of `faults` that has a victim at a random moment, and returns it.

        The moment is counted in lines of the log, so that a slow machine gets through the same phases.
        """
        if faults[0] == "stage" and not self.injected:
            more = 0
            delay = rng.uniform(0, 0.4)
        else:
            more = max(0, rng.randint(-3, 20))
            delay = rng.uniform(0, 0.2 if more else 1.5)
        node = rng.randrange(NODES)
        seconds = 4.5 * rng.random() ** 3
        lines = self._run.log.count("\n") + more
        self.wait(lambda: self._run.log.count("\n") >= lines)
        moment = time.monotonic() + delay
        if not self.wait(lambda: time.monotonic() > moment):
            return None
        with suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):  # It has just ended.
            for fault in faults:
                if self._strike(fault, node, time.monotonic() + seconds):
                    self.injected.append(fault)
                    return fault
        return None

    def _strike(self, fault, node, until):
        if not any(self._run.program(name, node) for name in ("stage", "launcher")):
            return False
        if fault == "store outage":
            self._outage_ends = until
            self._line.is_cut = True
        elif fault == "full disk":
            self._full_disk_ends = until
            self._filler = self._run.fill("tmp")
        elif fault == "eviction":
            self._run.send_signal(signal.SIGTERM)
        else:
            victim = self._run.program(fault, node)
            if not victim:
                return False
            victim.kill()
        return True


def assert_every_manifest_matches(s3, bucket):
    """Checks each folder against its folder manifest. Returns the step of the newest checkpoint, or 0."""

    def content(key):
        with suppress(s3.exceptions.NoSuchKey):
            return s3.get_object(Bucket=bucket, Key=key)["Body"].read()

    keys = [item["Key"] for item in s3.list_objects_v2(Bucket=bucket).get("Contents", ())]
    newest = 0
    for key in (key for key in keys if key.endswith("/manifest.json")):
        before = content(key)
        if before:
            folder = key.rpartition("/")[0]
            manifest = json.loads(before)
            found = {name: content(f"{folder}/{name}") or b"" for name in manifest["files"]}
            sums = {name: (len(c), hashlib.sha256(c).hexdigest()) for name, c in found.items()}
            if content(key) != before:  # Pruning takes the manifest first.
                continue
            assert sums == {name: (file["size"], file["sha256"]) for name, file in manifest["files"].items()}, folder
            if "/prepared/" in key:
                continue
            steps = [json.loads(line)["step"] for line in found["metrics.jsonl"].splitlines()]
            assert steps == list(range(1, len(steps) + 1))
            if "/checkpoints/" in key:
                newest = max(newest, manifest["step"])
    return newest


def is_enough(injected):
    return injected.total() >= FAULT_COUNT and injected.keys() == FAULTS.keys()


def run_attempt(job, number, line, check, rng, injected):
    """Returns whether the job has succeeded. The faults that are furthest behind their weight come first."""
    with Run(job, {"tmp": "size=16m"}, partial(as_attempt, number)) as run:
        attempt = Attempt(run, line)
        attempt.wait(lambda: run.program("stage", NODES - 1))
        while run.process.is_alive() and not is_enough(injected):
            faults = sorted(
                rng.sample(list(FAULTS), len(FAULTS)), key=lambda fault: injected[fault] / FAULTS[fault].weight
            )
            fault = attempt.inject(rng, faults)
            if fault:
                injected[fault] += 1
                if FAULTS[fault].always_ends:
                    break
        attempt.wait()
        code = run.wait()
    story = f"after {attempt.injected}:\n{run.log}"
    last_line = run.log.splitlines()[-1]
    endings = tuple(filter(None, (FAULTS[fault].ending for fault in attempt.injected)))
    assert code == 0 or last_line.startswith(endings), story
    assert "Traceback" not in run.log, story
    stored = check()
    if last_line.startswith(FAULTS["eviction"].ending):
        assert stored >= run.last_step, story
    return code == 0


@pytest.mark.slow
@pytest.mark.usefixtures("plain_matmuls")
@pytest.mark.timeout(300 + 15 * FAULT_COUNT)
def test_whatever_dies_and_whenever_the_result_is_the_undisturbed_one(minio, s3, tiny_model, tiny_data, tmp_path):
    run_job(write_job(tmp_path / "undisturbed", tiny_model, tiny_data, **SECTIONS))
    expected = tmp_path / "undisturbed/out/final"
    rng = random.Random(SEED)
    injected = Counter()
    jobs = 0
    with Proxy(minio) as line:
        while not is_enough(injected):
            jobs += 1
            bucket = new_bucket(minio)
            folder = tmp_path / f"job-{jobs}"
            sections = SECTIONS | {
                "checkpoint": {"everySteps": 4, "keep": 2},
                "parallel": {"nodes": NODES},
                "output": {"uri": f"s3://{bucket}/out", "merged": True},
                "storage": {"endpoint": line.endpoint},
            }
            job = write_job(folder, tiny_model, tiny_data, **sections)
            check = partial(assert_every_manifest_matches, s3, bucket)
            for number in itertools.count():
                if run_attempt(job, number, line, check, rng, injected):
                    break

            s3.head_object(Bucket=bucket, Key="out/merged/manifest.json")
            final = folder / "final"
            final.mkdir()
            for item in s3.list_objects_v2(Bucket=bucket, Prefix="out/final/")["Contents"]:
                s3.download_file(bucket, item["Key"], final / Path(item["Key"]).name)
            results.assert_complete(final)
            results.assert_same_adapter(results.tensors(final), results.tensors(expected))
            results.assert_same_steps(results.metrics(final), results.metrics(expected))
    print(f"{jobs} jobs, with {injected.total()} faults: {dict(injected)}")
