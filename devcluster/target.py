"""The cluster that tests and benchmarks use: the one that TUNELET_TEST_KUBECONFIG names, else the throwaway one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from devcluster import cluster
from devcluster.commands import DevclusterError
from devcluster.installation import Installation, installed, uninstall

KUBECONFIG = "TUNELET_TEST_KUBECONFIG"


def _given() -> cluster.Cluster:
    variables = [f"TUNELET_TEST_{name}_IMAGE" for name in ("OPERATOR", "TRAINER", "S3")]
    if unset := [variable for variable in variables if not os.environ.get(variable)]:
        raise DevclusterError(f"{KUBECONFIG} also needs {', '.join(unset)}: see docs/test-cluster.md")
    operator, trainer, s3 = (os.environ[variable] for variable in variables)
    return cluster.Cluster(Path(os.environ[KUBECONFIG]).resolve(), operator, trainer, s3, started=False)


@contextmanager
def tunelet_on_a_cluster() -> Iterator[Installation]:
    """Ends the throwaway cluster if it started it, and removes what it installed on a given one."""
    given = bool(os.environ.get(KUBECONFIG))
    target = _given() if given else cluster.up()
    try:
        with installed(target) as site:
            try:
                yield site
            finally:
                if given:
                    uninstall(site.client)
    finally:
        if target.started:
            cluster.down()
