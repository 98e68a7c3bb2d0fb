"""A job of only a model and data: it gets the chart's defaults, a typo is edited, and then its epochs are raised."""

import json

import pytest

from devcluster.installation import NAMESPACE, OUTPUT_PREFIX
from tests.kit import results

pytestmark = [pytest.mark.cluster, pytest.mark.background]


def test_a_job_without_an_output_is_corrected_finished_and_extended(cluster, client, inputs, start, tmp_path):
    job = start(output=None, storage=None, data={"train": ["s3://tunelet/tiny/typo.jsonl"]})
    output = f"{OUTPUT_PREFIX}/{NAMESPACE}/{job.name}-{job.uid[:8]}"
    assert job.finish("Failed")["outputUri"] == output
    assert job.condition("Failed")["reason"] == "DataNotFound"

    job.applied["spec"]["data"] = inputs["data"]
    client.apply(job.applied)
    first = job.await_status(lambda status: status["phase"] == "Succeeded", "the corrected job to succeed")
    assert first["artifact"]["uri"] == f"{output}/final"
    assert first["startTime"] < first["completionTime"]
    assert output in client.kubectl("get", "ftj", job.name, "--output=wide")
    reapplied = json.loads(client.apply(job.applied, "--output=json"))
    assert reapplied["metadata"]["generation"] == first["observedGeneration"]
    assert "uri" not in reapplied["spec"]["output"]
    job.tunelet("pull", tmp_path / "first", "--endpoint", cluster.endpoint)

    job.applied["spec"]["training"] = {"epochs": 2}
    client.apply(job.applied)
    job.await_status(lambda status: status["phase"] != "Succeeded", "the job to start again")
    second = job.finish()
    assert second["resumedFromStep"] == 1
    assert second["progress"]["step"] == 2
    assert second["completionTime"] > first["completionTime"]
    final = cluster.pull(f"{output}/final", tmp_path / "second")
    assert json.loads((final / "manifest.json").read_text())["step"] == 2
    kept = cluster.pull(f"{output}/previous/step-00000001/final", tmp_path / "kept")
    results.assert_complete(kept)
    assert (kept / "manifest.json").read_bytes() == (tmp_path / "first/manifest.json").read_bytes()
