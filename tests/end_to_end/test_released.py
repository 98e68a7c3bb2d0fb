"""What release 0.1.0 wrote still opens. Its own `tunelet run` made these outputs, which must never be made again.

Beside each interrupted output, `expected/` holds the weights and metrics that the release reached undisturbed. `ddp`
was killed while only one of its two pods had uploaded steps 4 and 6; the others were stopped by Ctrl-C.
"""

import json
import shutil

import pytest
from ruamel.yaml import YAML

from tests.kit import gang, results
from tests.kit.local import tunelet
from tests.kit.parts import CHECKOUT
from tunelet_api import identity
from tunelet_cli.manifest import load_job

RELEASE = CHECKOUT / "tests/end_to_end/release-0.1.0"
IDENTITIES = json.loads((RELEASE / "manifests/identities.json").read_text())


@pytest.fixture
def release(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "release")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run(folder, monkeypatch, **changes):
    """Runs the folder's job manifest, with the fields of `changes` set in its sections."""
    spec = YAML(typ="safe").load(folder / "job.yaml")["spec"]
    for section, fields in changes.items():
        spec[section] = spec.get(section, {}) | fields
    monkeypatch.chdir(folder)
    return gang.run(folder, spec["model"]["uri"], spec["data"]["train"][0], **spec)


@pytest.mark.parametrize("name", IDENTITIES)
def test_a_manifest_is_still_valid_and_keeps_its_identity(name):
    spec = load_job(RELEASE / "manifests" / name).spec
    assert identity.digest(identity.settings(spec)) == IDENTITIES[name]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "step"), [("ddp", 2), ("zero-3", 4), ("expert-parallel", 4)])
def test_an_interrupted_job_ends_as_the_release_did_undisturbed(name, step, release, monkeypatch):
    report = run(release / name, monkeypatch)
    final = release / name / "out/final"
    expected = release / name / "expected"
    assert report.resumed_from_step == step
    results.assert_complete(final)
    results.assert_same_steps(results.metrics(final), results.metrics(expected))
    if name == "zero-3":
        start = results.all_tensors(release / "llama")
        results.assert_same_changes(results.all_tensors(final), results.all_tensors(expected), start)
    else:
        results.assert_same_adapter(results.tensors(final), results.tensors(expected))
    for checkpoint in (release / name).glob("out/checkpoints/*"):
        results.assert_complete(checkpoint)


@pytest.mark.slow
def test_a_finished_job_is_left_as_it_is(release):
    before = contents(release)
    assert "Nothing to train" in tunelet("run", release / "finished/job.yaml").stderr
    assert contents(release) == before


@pytest.mark.slow
def test_overwrite_replaces_all_of_a_finished_job(release, monkeypatch):
    run(release / "finished", monkeypatch, training={"maxSteps": 2}, output={"overwrite": True})
    out = release / "finished/out"
    folders = [*out.glob("checkpoints/*"), *out.glob("exports/*"), out / "merged", out / "final"]
    assert [len(results.metrics(folder)) for folder in folders] == [2, 2, 2, 2]
    for folder in folders:
        results.assert_complete(folder)
