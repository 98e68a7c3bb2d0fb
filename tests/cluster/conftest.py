"""The cluster, the jobs that tests share, and the order that keeps two cores busy.

A job spends much of its time on one core or on a timer, so the tests overlap:

1. Tests marked `background` start at once, in a few threads. Their arguments can be parameters, `start`, `tmp_path`
   and this file's session fixtures.
2. Unmarked tests run meanwhile, one after another.
3. Each background test is reported, once it has finished.
4. Tests marked `exclusive`, which would disturb other jobs, run last.
"""

import inspect
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

import devcluster
from devcluster.installation import NAMESPACE, STORAGE
from devcluster.target import KUBECONFIG, tunelet_on_a_cluster
from tests.cluster.job import Job
from tests.cluster.slow_job import CONFIG_MAP, slow_job
from tests.kit import banking77, tiny
from tests.kit.parts import need
from tunelet import Client

THREADS = 3
BACKGROUND_RUN = pytest.StashKey[Future]()


def pytest_configure(config):
    config.addinivalue_line("markers", "background: runs in a thread, beside other cluster tests")
    config.addinivalue_line("markers", "exclusive: has the cluster to itself")


def is_marked(item, marker):
    return item.get_closest_marker(marker) is not None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (is_marked(item, "exclusive"), is_marked(item, "background")))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Reports a background test's outcome, in place of calling it."""
    if BACKGROUND_RUN not in pyfuncitem.stash:
        return None
    pyfuncitem.stash[BACKGROUND_RUN].result()
    return True


@pytest.fixture(scope="session")
def cluster():
    """Tunelet on a cluster, and its bucket."""
    missing = [] if os.environ.get(KUBECONFIG) else devcluster.missing()
    need(not missing, f"{'; '.join(missing)}. Or run these tests on kind, with {KUBECONFIG}: see docs/test-cluster.md")
    with tunelet_on_a_cluster() as installation:
        installation.client.apply(CONFIG_MAP)
        yield installation


@pytest.fixture(scope="session")
def client(cluster):
    return cluster.client


@pytest.fixture(scope="session")
def sdk(client):
    return Client(NAMESPACE, kubeconfig=client.environment["KUBECONFIG"])


@pytest.fixture(scope="session")
def inputs(cluster, tiny_model, tiny_data):
    """The sections of a job that trains the tiny model."""
    return {
        "model": {"uri": cluster.put(tiny_model, "tiny/model")},
        "data": {"train": [cluster.put(tiny_data, "tiny/train.jsonl")]},
        "storage": STORAGE,
    }


# Background tests build no model themselves, since torch's seed and transformers' lazy imports are not thread-safe.
@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("mixtral"), "mixtral")


@pytest.fixture(scope="session")
def banking_task(tmp_path_factory):
    return banking77.save_task(tmp_path_factory.mktemp("banking77"))


@pytest.fixture(scope="session")
def model_with_infinite_weight(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("infinite"))
    model = tiny.model()
    model.model.norm.weight.data[0] = float("inf")
    model.save_pretrained(folder)
    return folder


@contextmanager
def starting_jobs(client, inputs):
    """Yields a function that applies a job. Its jobs are deleted when the block ends."""
    with ExitStack() as cleanup:

        def start(**sections):
            job = Job(client, inputs, **sections)
            cleanup.callback(job.delete)
            return job

        yield start


@pytest.fixture
def start(request, client, inputs):
    """Applies a job on the tiny model. Only an exclusive test has room for the default resource requests."""
    with starting_jobs(client, inputs) as start:
        yield partial(start, default_requests=is_marked(request.node, "exclusive"))


@pytest.fixture(scope="session")
def threads(cluster):
    """The background threads. They end before the cluster does."""
    pool = ThreadPoolExecutor(THREADS)
    yield pool
    pool.shutdown(cancel_futures=True)


def run_test(test, arguments, client, inputs):
    with starting_jobs(client, inputs) as start:
        if "start" in inspect.signature(test).parameters:
            arguments["start"] = start
        test(**arguments)


@pytest.fixture(scope="session", autouse=True)
def background_tests(request, tmp_path_factory):
    """Starts the shared job and the background tests, as far as they are selected."""
    fixture = request.getfixturevalue
    if any("undisturbed" in item.fixturenames for item in request.session.items):
        fixture("undisturbed_run")
    for item in request.session.items:
        if not is_marked(item, "background"):
            continue
        arguments = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        for name in inspect.signature(item.function).parameters:
            if name == "tmp_path":
                arguments[name] = tmp_path_factory.mktemp("background")
            elif name != "start" and name not in arguments:
                arguments[name] = fixture(name)
        run = fixture("threads").submit(run_test, item.function, arguments, fixture("client"), fixture("inputs"))
        item.stash[BACKGROUND_RUN] = run


@dataclass(frozen=True)
class FinishedJob:
    """A job, its result, and what could be seen of it while it ran."""

    job: Job
    final: Path
    kubectl_watch: str
    tunelet_watch: str
    metrics_page: str
    operator_log: str


def observe(cluster, job, folder):
    client = cluster.client
    with client.start("kubectl", "get", "ftj", job.name, "--watch") as watch:
        try:
            job.await_training()
            metrics_path = f"/api/v1/namespaces/{NAMESPACE}/pods/{job.pod(0)}:8470/proxy/metrics"
            metrics_page = client.kubectl("get", f"--raw={metrics_path}")
            tunelet_watch = job.tunelet("status", "--watch").stdout
        finally:
            watch.terminate()
        kubectl_watch = watch.communicate()[0]
    final = cluster.pull(f"{job.output}/final", folder / "final")
    operator_log = client.kubectl("logs", client.leader())
    return FinishedJob(job, final, kubectl_watch, tunelet_watch, metrics_page, operator_log)


@pytest.fixture(scope="session")
def undisturbed_run(cluster, inputs, threads, tmp_path_factory):
    with starting_jobs(cluster.client, inputs) as start:
        # An awkward name, and a user id that the image does not know.
        job = start(name="2-nodes.v1." + "long-" * 14 + "name", **slow_job(securityContext={"runAsUser": 12345}))
        yield threads.submit(observe, cluster, job, tmp_path_factory.mktemp("undisturbed"))


@pytest.fixture(scope="session")
def undisturbed(undisturbed_run):
    """A slow job of two pods that nothing has interrupted."""
    return undisturbed_run.result(timeout=900)
