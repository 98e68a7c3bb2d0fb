"""Runs the checks of a machine or a cluster, and prints their findings."""

from collections.abc import Iterable, Iterator
from contextlib import chdir
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from tunelet import Client, FineTuneJob
from tunelet_api.spec import Spec
from tunelet_cli.doctor import cluster as cluster_checks
from tunelet_cli.doctor.finding import Finding, Level
from tunelet_cli.doctor.job import fill_in
from tunelet_cli.manifest import load_job, require_output
from tunelet_cli.terminal import printable

_LEVEL_WIDTH = 9


def _print(label: str, text: str) -> None:
    """Prints one line. The text may come from the cluster, and must not be able to fake another finding."""
    line = printable(" ".join(text.split()))
    print(f"{label:<{_LEVEL_WIDTH}}{line}", flush=True)


def show(findings: Iterable[Finding]) -> int:
    """Prints each finding as it comes, with its fix below. Returns the exit code: 1 if any is an error."""
    failed = False
    for finding in findings:
        _print(finding.level.value, f"{finding.subject}: {finding.message}")
        if finding.fix:
            _print("", f"fix: {finding.fix}")
        failed |= finding.level is Level.ERROR
    return int(failed)


def _bucket(spec: Spec, cluster: Client | None, endpoint: str | None) -> Iterator[Finding]:
    if not find_spec("boto3"):
        yield Finding(Level.WARNING, "bucket", "not checked, as boto3 is missing", "Install the extra [pull].")
        return
    from tunelet_cli.doctor import bucket

    yield from bucket.findings(spec, cluster, endpoint)


def _local_output(spec: Spec, directory: Path, endpoint: str | None) -> Iterator[Finding]:
    with chdir(directory):
        yield from _bucket(spec, None, endpoint)


def check_machine(manifest: Path | None, endpoint: str | None) -> int:
    """Checks this machine, and the job's output as `tunelet run` would reach it. Returns the exit code."""
    output: Iterable[Finding] = ()
    gpus = 0
    if manifest:
        spec = load_job(manifest).spec
        require_output(manifest, spec)
        output = _local_output(spec, manifest.parent, endpoint)
        gpus = spec.resources.gpus * spec.parallel.nodes
    from tunelet_cli.doctor import machine

    return show(chain(machine.findings(gpus), output))


def check_cluster(cluster: Client, manifest: Path | None, endpoint: str | None) -> int:
    """Checks the cluster, and what the job needs of it. Returns the exit code."""
    job = None
    if manifest:
        job = FineTuneJob.from_file(manifest)
        cluster = Client(cluster.namespace or job.namespace, cluster.context, cluster.kubeconfig)
    connection = cluster_checks.connect(cluster)
    code = show([connection.finding])
    if not connection.reached:
        return code
    if job is None:
        return code | show(cluster_checks.findings(cluster, None))
    spec, output_findings = fill_in(job.validated(), cluster.api.namespace, cluster_checks.job_defaults(cluster))
    code |= show(chain(cluster_checks.findings(cluster, spec), output_findings))
    if spec.output.uri:
        code |= show(_bucket(spec, cluster, endpoint))
    return code
