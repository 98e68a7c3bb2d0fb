"""`tunelet eval`, compared with plain transformers and peft."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.kit import gang, results
from tests.kit.local import tunelet, write_job
from tests.kit.parts import CHECKOUT
from tunelet import Client
from tunelet_cli.manifest import UserError
from tunelet_cli.results.evaluate import Options, evaluate
from tunelet_cli.results.fetch import find

pytestmark = pytest.mark.slow

PROMPTS = ["red", "north é", "seven blue green", "south", "blue"]
LENGTH = {"name": "length", "type": "python", "code": "def grade(answer): return len(answer)"}


@pytest.fixture(scope="module")
def output(tiny_model, tiny_data, tmp_path_factory):
    sections = {
        "data": {"systemPrompt": "Be brief.", "validationFraction": 0.1},
        "evaluation": {"graders": [{"type": "exact"}, LENGTH], "maxNewTokens": 6},
        "output": {"merged": True},
    }
    return gang.train(tmp_path_factory.mktemp("job"), tiny_model, tiny_data, **sections)


@torch.no_grad()
def plain_answers(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    answers = []
    for text in PROMPTS:
        messages = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False, eos_token_id=[1, 2])
        new_tokens = tokens[0, prompt["input_ids"].shape[1] :]
        answers.append(tokenizer.decode([token for token in new_tokens if token not in (1, 2)]))
    return answers


@pytest.fixture(scope="module")
def answers(output, tiny_model):
    """The base's and the result's."""
    models = (AutoModelForCausalLM.from_pretrained(tiny_model), results.load_strictly(tiny_model, output / "final"))
    base, tuned = (plain_answers(model, output / "final") for model in models)
    assert all(before.strip() != after.strip() for before, after in zip(base, tuned, strict=True))
    return base, tuned


@pytest.fixture
def data(answers, tmp_path):
    """The base has the first row right, and the result the next three."""
    base, tuned = answers
    rows = zip(PROMPTS, [base[0], *tuned[1:4], "neither"], strict=True)
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"q": prompt, "a": answer}) + "\n" for prompt, answer in rows))
    return path


def run(source, data, merged=False, **options):
    options.setdefault("columns", ["prompt=q", "completion=a"])
    evaluate(find(str(source), Client(), merged, None, None), [str(data)], None, Options(**options))


def predicted(path):
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [line["base"]["answer"] for line in lines], [line["tuned"]["answer"] for line in lines]


def test_it_shows_both_scores_and_the_row_that_got_worse_and_runs_no_code_of_the_result(
    output, data, answers, tmp_path
):
    columns = ["--column", "prompt=q", "--column", "completion=a"]
    done = tunelet("eval", output, data, *columns, "--predictions", tmp_path / "predictions.jsonl")

    assert predicted(tmp_path / "predictions.jsonl") == answers
    assert "| exact  | 0.200 | 0.600 | +0.400 |" in done.stdout
    assert "Of 5 rows, 3 got better and 1 got worse." in done.stdout
    assert "line 1: exact 1 to 0\n  prompt:    red\n" in done.stdout
    assert "length" not in done.stdout
    assert "Skipping the Python grader length" in done.stderr


def test_a_whole_model_is_compared_with_its_base_by_another_manifests_graders(output, data, answers, tmp_path, capsys):
    evaluation = {"graders": [LENGTH], "maxNewTokens": 6}
    job = write_job(tmp_path, "model", "rows", data={"validationFraction": 0.1}, evaluation=evaluation)
    run(output, data, merged=True, graders_from=job, grader_types=["exact"], as_json=True)

    scores = json.loads(capsys.readouterr().out)
    assert scores["exact"]["base"] == 0.2
    assert scores["exact"]["tuned"] == 0.6
    assert scores["length"]["tuned"] == pytest.approx(sum(len(answer.strip()) for answer in answers[1]) / 5)


def test_it_scores_an_output_of_the_first_release(data, tmp_path, monkeypatch):
    release = shutil.copytree(CHECKOUT / "tests/end_to_end/release-0.1.0", tmp_path / "release")
    monkeypatch.chdir(release / "finished")
    result = find("./out", Client(), False, None, None)
    options = Options(columns=["prompt=q", "completion=a"], max_new_tokens=6, predictions=tmp_path / "predictions")
    evaluate(result, [str(data)], str(release / "llama"), options)

    merged = AutoModelForCausalLM.from_pretrained("out/merged")
    assert predicted(tmp_path / "predictions")[1] == plain_answers(merged, "out/merged")


def test_a_limit_takes_the_same_sample_each_time(output, data, tmp_path):
    for name in ("first", "second"):
        run(output, data, limit=2, predictions=tmp_path / name)
    assert len(predicted(tmp_path / "first")[0]) == 2
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grader_types": ["regex"]}, "others need --graders-from"),
        ({"columns": ["q"]}, "such as prompt=question"),
        ({"columns": ["question=q"]}, "question: no such field"),
        ({"predictions": Path("no/such/folder")}, "must be a new file"),
    ],
)
def test_a_bad_flag_is_refused(options, message, output, data):
    with pytest.raises(UserError, match=message):
        run(output, data, **options)
