"""A job with several sources: what it learns, how it resumes, and what its model card says."""

import json
import re
import signal
import time

import pytest

from tests.kit import gang, mixes, reference, results, tiny
from tests.kit.forked import Run, run_job
from tests.kit.local import write_job
from tests.kit.parts import until
from tunelet_api.reasons import JobError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]


def test_a_sharded_mix_learns_what_a_plain_loop_learns_from_the_repeated_rows(tiny_model, tmp_path):
    model = reference.adapted(reference.base(tiny_model), tmp_path / "start")
    data = mixes.three_sources(tmp_path, repeats=(2, 3, 1))
    data["sources"][2]["name"] = "```\n# tasks"
    lora = {"rank": 8, "initFrom": str(tmp_path / "start")}
    final = gang.train(tmp_path, tiny_model, "unused", data=data, lora=lora, parallel=gang.layout("fsdp", 2)) / "final"

    repeated = [mixes.chats("chats") * 2, mixes.chats("tickets") * 3, mixes.chats("tasks")]
    expected = reference.fit(model, [chat for chats in repeated for chat in chats], gang.TRAINING)
    results.assert_same_steps(results.metrics(final), expected)
    results.assert_same_adapter(results.tensors(final), reference.adapter_of(model))

    masks = [tiny.tokenizer().apply_chat_template(chats, return_assistant_tokens_mask=True) for chats in repeated]
    tokens = [sum(map(sum, marked.assistant_masks)) for marked in masks]
    card = (final / "README.md").read_text()
    for name, chats, trained in zip(["chats", "tickets", r"```\n# tasks"], repeated, tokens, strict=True):
        shares = rf"{len(chats)} +{len(chats) / 34:.1%} +{trained} +{trained / sum(tokens):.1%}"
        assert re.search(rf"^    {re.escape(name)} .* {shares}$", card, re.MULTILINE)


def hang_before_step_9():
    gang.before_step(9, lambda _: time.sleep(600))


def test_a_mix_that_is_killed_in_its_second_epoch_resumes_to_the_same_bytes(tiny_model, tmp_path):
    data = mixes.three_sources(tmp_path, repeats=(1, 2.5, 0.5), validationFraction=0.2)
    sections = {"data": data, "training": {"epochs": 3, "globalBatchSize": 4}, "checkpoint": {"everySteps": 7}}
    undisturbed = write_job(tmp_path / "undisturbed", tiny_model, "unused", **sections)
    killed = write_job(tmp_path / "killed", tiny_model, "unused", **sections)
    run_job(undisturbed)

    with Run(killed, before=hang_before_step_9) as run:
        run.wait_for(" step 8/15")
        until((killed.parent / "out/checkpoints/step-00000007/manifest.json").exists, "the upload", 120, pause=0.02)
        run.program("worker").send_signal(signal.SIGKILL)
        assert run.wait() != 0
    assert "Resuming from step 7" in run_job(killed).log

    finals = [job.parent / "out/final" for job in (undisturbed, killed)]
    expected, resumed = ((final / "adapter_model.safetensors").read_bytes() for final in finals)
    assert resumed == expected
    expected, resumed = ([line | {"seconds": 0} for line in results.metrics(final)] for final in finals)
    assert resumed == expected

    changed = json.loads(killed.read_text())
    changed["spec"]["data"]["sources"][1]["repeat"] = 2
    killed.write_text(json.dumps(changed))
    assert "data.sources" in run_job(killed, code=1).log


def test_resume_from_accepts_sources_that_have_moved_and_refuses_another_mix(tiny_model, tmp_path):
    first = gang.train(tmp_path / "first", tiny_model, "unused", data=mixes.three_sources(tmp_path, (1, 2, 1)))
    checkpoint = {"resumeFrom": str(first / "checkpoints/step-00000005")}

    def stage(folder, repeats):
        folder.mkdir()
        sections = {"data": mixes.three_sources(folder, repeats), "training": gang.TRAINING | {"maxSteps": 8}}
        return gang.staged(folder, tiny_model, "unused", checkpoint=checkpoint, **sections)

    assert stage(tmp_path / "moved", (1, 2, 1)).staged.resume_step == 5
    with pytest.raises(JobError, match=r"another data\.sources"):
        stage(tmp_path / "other", (1, 3, 1))
