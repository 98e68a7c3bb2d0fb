"""The Python client, its example notebook and its Argo Workflows step, on the cluster."""

import json
import os
import uuid

import nbformat
import pytest
from nbclient import NotebookClient

from devcluster.installation import BUCKET, NAMESPACE
from tests.cluster.job import UNSCHEDULABLE
from tests.kit import argo, banking77, local, results
from tests.kit.manifests import manifest
from tests.kit.parts import CHECKOUT
from tunelet import FineTuneJob, JobFailedError, NotFoundError, UserError

pytestmark = pytest.mark.cluster


def gated(name, inputs, threshold):
    return FineTuneJob(name, **inputs, evaluation={"gate": [{"metric": "exact", "atLeast": threshold}]})


def keys_under(cluster, uri):
    prefix = uri.removeprefix(f"s3://{BUCKET}/") + "/"
    listed = cluster.s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]
    return {item["Key"].removeprefix(prefix): item["LastModified"] for item in listed}


def run_notebook(cluster, folder, **parameters):
    """Runs the example with other parameters, as papermill does, and returns the outputs of its cells."""
    notebook = nbformat.read(CHECKOUT / "examples/fine-tune.ipynb", as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    environment = cluster.client.environment | {"IPYTHONDIR": str(folder / "ipython")}
    NotebookClient(notebook, timeout=300).execute(cwd=folder, env=environment)
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.background
def test_banking77_fails_an_impossible_gate_and_is_released_by_a_lower_one_without_training(
    cluster, sdk, banking_task, tmp_path
):
    """The released job then serves the examples too, which saves training two more."""
    model = cluster.put(banking_task.model, "banking77/model")
    train = cluster.put(banking_task.train, "banking77/train.jsonl")
    test = cluster.put(banking_task.test, "banking77/test.jsonl")
    inputs = {"model": {"uri": model}, "data": {"train": [train], "test": [test]}}
    name = f"banking77-{uuid.uuid4().hex[:6]}"
    try:
        job = sdk.submit(gated(name, inputs, 1.0))
        with pytest.raises(JobFailedError, match="must be at least 1") as raised:
            sdk.wait(job, timeout=300, quiet=True)
        rejected = sdk.get(job).status
        assert raised.value.reason == "GateFailed"
        assert raised.value.scores == rejected.scores
        assert rejected.artifact is None
        stored = keys_under(cluster, rejected.output_uri)
        assert "rejected/scores.json" in stored
        assert not [key for key in stored if key.startswith("final/")]
        assert "gradNorm" in sdk.logs(job)

        job = sdk.wait(sdk.submit(gated(name, inputs, 0.25)), timeout=300, quiet=True)
        assert "gradNorm" not in sdk.logs(job), "a step was trained"
        assert job.status.artifact.step == rejected.progress.total_steps
        checkpoints = {key: time for key, time in stored.items() if key.startswith("checkpoints/")}
        assert checkpoints
        assert checkpoints.items() <= keys_under(cluster, rejected.output_uri).items()
        assert sdk.scores(name) == rejected.scores

        final = sdk.pull(job, tmp_path / "final", endpoint=cluster.endpoint)
        assert os.environ["AWS_ACCESS_KEY_ID"] == "test-access-key", "the job's keys stay out of this process"
        exact = job.scores["exact"]
        assert [exact.base, exact.tuned] == pytest.approx(banking77.scores(banking_task, final), abs=1e-9)
        assert exact.tuned > exact.base > 0

        outputs = argo.run_step(cluster.client, gated(name, inputs, 0.25))
        assert outputs["uri"] == job.status.artifact.uri
        assert json.loads(outputs["scores"])["exact"] == exact.plain()

        parameters = {"NAMESPACE": NAMESPACE, "NAME": name, "MODEL": model, "TRAIN": train, "TEST": test}
        cells = run_notebook(cluster, tmp_path, **parameters, AT_LEAST=0.25, ENDPOINT=cluster.endpoint)
        (bar,) = (cell.data["text/html"] for cell in cells if cell.output_type == "display_data")
        assert f'<progress value="100" max="100"></progress> {name} Succeeded' in bar
        assert f"base {exact.base:.1%}, tuned {exact.tuned:.1%}" in "".join(cell.get("text", "") for cell in cells)
        results.assert_complete(tmp_path / name)
        assert name not in [job.name for job in sdk.list()]
    finally:
        cluster.client.kubectl("delete", "ftj", name, "--ignore-not-found")


def test_the_argo_step_creates_its_job_and_fails_with_the_jobs_reason(client):
    job = FineTuneJob.from_dict(manifest("from-argo", run={"activeDeadlineSeconds": 1}, **UNSCHEDULABLE))
    try:
        with pytest.raises(argo.StepFailedError, match="DeadlineExceeded: The job has been active"):
            argo.run_step(client, job)
    finally:
        client.kubectl("delete", "ftj", "from-argo", "--ignore-not-found")


def test_a_job_is_submitted_edited_listed_and_deleted(sdk, client):
    spec = manifest(**UNSCHEDULABLE)["spec"]
    job = sdk.submit(FineTuneJob("edited", labels={"team": "sdk"}, **spec, checkpoint={"everySteps": 7}, lora=None))
    try:
        with pytest.raises(TimeoutError, match="edited is Pending"):
            sdk.wait(job, timeout=1, quiet=True)
        assert sdk.suspend(job, timeout=60).status.holds("Suspended")
        again = sdk.submit(FineTuneJob("edited", labels={"team": "sdk"}, **spec))
        assert again.spec.checkpoint.every_steps is None
        assert again.spec.run.suspend
        assert sdk.edit("ftj/edited", parallel={"nodes": 2}).spec.parallel.nodes == 2
        with pytest.raises(UserError, match="unknown field"):
            sdk.edit(job, parallel={"ndoes": 2})

        assert [job.name for job in sdk.list("team=sdk")] == ["edited"]
        table = local.tunelet("list", "-A", "-l", "team=sdk", env=client.environment).stdout
        header, row = (line.split() for line in table.splitlines())
        assert header[:3] == ["NAMESPACE", "NAME", "PHASE"]
        assert row[:3] == [NAMESPACE, "edited", "Suspended"]
        watch = sdk.watch(job)
        next(watch)
    finally:
        sdk.delete(job)
    with pytest.raises(NotFoundError, match="was deleted"):
        next(watch)
    with pytest.raises(NotFoundError, match=f"in the namespace {NAMESPACE}"):
        sdk.get(job)
