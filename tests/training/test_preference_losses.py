"""Each preference objective against TRL's trainer or, where TRL departs from the paper, against the paper's formula."""

import math
import warnings

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model_state_dict
from torch.nn.functional import logsigmoid

from tests.kit import gang, preferences, reference, results, tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

STEPS = 3
LEARNING_RATE = 1e-3
TRAINING = {
    "maxSteps": STEPS,
    "globalBatchSize": preferences.COUNT,
    "microBatchTokens": 130,
    "learningRate": LEARNING_RATE,
    "schedule": "constant",
    "warmupSteps": 0,
    "maxGradNorm": 0,
}
TRL_METRICS = {
    "loss": "loss",
    "gradNorm": "grad_norm",
    "rewardChosen": "rewards/chosen",
    "rewardRejected": "rewards/rejected",
    "rewardMargin": "rewards/margins",
    "rewardAccuracy": "rewards/accuracies",
    "kl": "kl",
}


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    """An adapter that changes the model, so that the bare base would be the wrong reference."""
    folder = tmp_path_factory.mktemp("adapter")
    reference.adapted(reference.base(tiny_model), folder)
    return folder


def start_of(method, tiny_model, adapter):
    model = reference.base(tiny_model)
    return PeftModel.from_pretrained(model, adapter, is_trainable=True) if method == "lora" else model


def our_job(folder, tiny_model, adapter, method, objective, rows, **data):
    sections = {"method": "full"} if method == "full" else {"lora": {"initFrom": str(adapter)}}
    data |= {"chatTemplate": preferences.TEMPLATE, "shuffle": False}
    file = preferences.save(folder / "rows.jsonl", rows)
    return gang.train(folder, tiny_model, file, objective=objective, data=data, training=TRAINING, **sections)


def assert_same_gradients(out, model, optimizer):
    """Compares Adam's first moments, which are a weighted sum of every step's gradient."""
    checkpoint = out / f"checkpoints/step-{STEPS:08d}"
    moments = {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters() if p in optimizer.state}
    assert len(moments) == len(get_peft_model_state_dict(model) if isinstance(model, PeftModel) else model.state_dict())
    for name, expected in moments.items():
        stored_name = name.removeprefix("base_model.model.").replace(".default", "")
        actual = results.master(checkpoint, stored_name, expected.shape, "exp_avg")
        assert (actual - expected).norm() <= 1e-4 * expected.norm(), name


def trl_trainer(kind, options, model, ref_model, rows, folder):
    with warnings.catch_warnings(action="ignore"):
        import trl
        from trl.experimental import cpo

    classes = {"dpo": (trl.DPOTrainer, trl.DPOConfig), "kto": (trl.KTOTrainer, trl.KTOConfig)}
    trainer_class, config_class = classes.get(kind, (cpo.CPOTrainer, cpo.CPOConfig))
    config = config_class(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        max_steps=STEPS,
        per_device_train_batch_size=preferences.COUNT,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=1e9,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **options,
    )
    arguments = {"ref_model": ref_model} if kind in classes else {}
    tokenizer = tiny.tokenizer(preferences.TEMPLATE)
    data = Dataset.from_list(rows)
    return trainer_class(model, args=config, train_dataset=data, processing_class=tokenizer, **arguments)


@pytest.mark.parametrize(
    ("method", "objective", "trainer", "options"),
    [
        ("lora", {"type": "dpo"}, "dpo", {}),
        (
            "full",
            {"type": "dpo", "beta": 0.3, "sftWeight": 0.5},
            "dpo",
            {"beta": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
        ),
        ("lora", {"type": "ipo"}, "dpo", {"loss_type": ["ipo"]}),
        (
            "full",
            {"type": "simpo", "gamma": 0.8, "labelSmoothing": 0.1},
            "cpo",
            {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2, "simpo_gamma": 0.8, "label_smoothing": 0.1},
        ),
        ("lora", {"type": "kto", "undesirableWeight": 1.5}, "kto", {"undesirable_weight": 1.5}),
    ],
    ids=["dpo", "dpo+sft", "ipo", "simpo", "kto"],
)
def test_losses_rewards_and_gradients_are_trls(method, objective, trainer, options, tiny_model, adapter, tmp_path):
    rows = preferences.labelled() if trainer == "kto" else preferences.pairs()
    model = start_of(method, tiny_model, adapter)
    ref_model = reference.base(tiny_model) if method == "full" else None  # TRL copies an adapter itself.
    theirs = trl_trainer(trainer, options, model, ref_model, rows, tmp_path / "trl")
    theirs.train()
    if trainer == "kto":  # It has shuffled the rows, and their order decides the mismatched pairs.
        rows = [{name: row[name] for name in rows[0]} for row in theirs.train_dataset]
    out = our_job(tmp_path, tiny_model, adapter, method, objective, rows)

    lines = results.metrics(out / "final")
    for ours, logged in zip(lines, theirs.state.log_history[:STEPS], strict=True):
        names = [name for name, key in TRL_METRICS.items() if key in logged]
        if ours["step"] == 1 and "rewardAccuracy" in names:
            names.remove("rewardAccuracy")
        assert len(names) >= 5
        expected = {name: logged[TRL_METRICS[name]] for name in names}
        assert {name: ours[name] for name in names} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert_same_gradients(out, model, theirs.optimizer.optimizer)
    if objective == {"type": "dpo"}:
        assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    if trainer == "kto":
        assert lines[-1]["kl"] > 0, "the KL term took no part"


def scores(model, rows, column):
    """Returns each answer's summed log-probability and its number of tokens, with every answer run alone."""
    tokenizer = tiny.tokenizer(preferences.TEMPLATE)
    sums = []
    lengths = []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids
        ids = torch.tensor([tokenizer.apply_chat_template(row["prompt"] + row[column]).input_ids])
        lengths.append(ids.shape[1] - len(prompt))
        sums.append(-model(ids, labels=ids.where(torch.arange(ids.shape[1]) >= len(prompt), -100)).loss * lengths[-1])
    return torch.stack(sums), torch.tensor(lengths)


def orpo(model, _start, rows):
    """Equations 6 and 7 of the paper, with a weight of 0.2."""
    chosen, lengths = scores(model, rows, "chosen")
    rejected, rejected_lengths = scores(model, rows, "rejected")
    better, worse = (chosen / lengths).exp(), (rejected / rejected_lengths).exp()
    odds_ratio = (better / (1 - better)) / (worse / (1 - worse))
    return -chosen.sum() / lengths.sum() - 0.2 * logsigmoid(odds_ratio.log()).mean()


def log_ratios(model, start, rows, column):
    return scores(model, rows, column)[0] - scores(start, rows, column)[0].detach()


def conservative_dpo(model, start, rows):
    margins = 0.1 * (log_ratios(model, start, rows, "chosen") - log_ratios(model, start, rows, "rejected"))
    return torch.nn.functional.binary_cross_entropy_with_logits(margins, torch.full_like(margins, 0.8))


def kto_on_pairs(model, start, rows):
    """Equation 8 of the paper. Each prompt is mismatched with both answers of the row before it."""
    mismatched = [rows[index - 1] | {"prompt": row["prompt"]} for index, row in enumerate(rows)]
    both = ("chosen", "rejected")
    kl = torch.cat([log_ratios(model, start, mismatched, column) for column in both]).mean().detach().clamp(min=0)
    chosen, rejected = (log_ratios(model, start, rows, column) for column in both)
    return torch.cat([1.2 * (1 - torch.sigmoid(0.1 * (chosen - kl))), 1 - torch.sigmoid(0.1 * (kl - rejected))]).mean()


@pytest.mark.parametrize(
    ("objective", "formula"),
    [
        ({"type": "orpo", "beta": 0.2}, orpo),
        ({"type": "dpo", "labelSmoothing": 0.2}, conservative_dpo),
        ({"type": "kto", "desirableWeight": 1.2}, kto_on_pairs),
    ],
    ids=["orpo", "smoothed dpo", "kto on pairs"],
)
def test_losses_and_gradients_are_the_papers(objective, formula, tiny_model, adapter, tmp_path):
    rows = preferences.pairs()
    model, start = (start_of("lora", tiny_model, adapter) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0)
    steps = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = formula(model, start, rows)
        loss.backward()
        steps.append({"loss": loss.item()})
        optimizer.step()
    if objective["type"] != "kto":  # Its validation data is mismatched in another order.
        steps[-1]["evalLoss"] = formula(model, start, rows).item()
    out = our_job(tmp_path, tiny_model, adapter, "lora", objective, rows, validation=[str(tmp_path / "rows.jsonl")])
    results.assert_same_steps(results.metrics(out / "final"), steps)
    assert_same_gradients(out, model, optimizer)
