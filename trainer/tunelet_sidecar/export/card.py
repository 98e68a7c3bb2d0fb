"""The model card: the README.md of an export or of an output format's folder.

Text from the user appears only inside code blocks, as one-line literals, so that it cannot break the Markdown.
"""

import json
import textwrap
from collections.abc import Sequence

from tunelet_api.gate import regression_notice
from tunelet_api.scores import EVAL_LOSS, Scores
from tunelet_api.spec import FineTuneJob, Spec
from tunelet_api.stored import StepMetrics
from tunelet_data.scoring.results import score_table
from tunelet_data.shares import share_table
from tunelet_pod.workdir import Staged
from tunelet_sidecar.export.card_usage import usage_sections
from tunelet_sidecar.export.format import Format

PLOT = "loss.svg"


def _training_section(spec: Spec, staged: Staged) -> str:
    provenance = staged.provenance
    inputs = {
        "baseModel": staged.model_name,
        "baseRevision": provenance.model_revision,
        "dataDigest": provenance.data_digest,
        "checkpoint.resumeFrom": spec.checkpoint.resume_from,
        "extendedAfterSteps": provenance.extended_after,
    }
    # The provenance has only the settings that differ from their defaults.
    always_shown: dict[str, object] = {
        "method": spec.method,
        "training.learningRate": spec.training.learning_rate,
        "training.globalBatchSize": spec.training.global_batch_size,
        "data.maxLength": spec.data.max_length,
    }
    if spec.method == "lora":
        always_shown |= {"lora.rank": spec.lora.rank, "lora.alpha": spec.lora.alpha}
    settings = dict(sorted((always_shown | provenance.settings).items()))
    del settings["model.uri"]
    if spec.data.sources:
        del settings["data.train"]
    facts = "\n".join(f"{key}: {json.dumps(value)}" for key, value in (inputs | settings).items() if value is not None)
    return f"""\
## Training

![The loss by step]({PLOT})

```yaml
{facts}
```

Other settings are at their defaults. `job.yaml` holds them all, `metrics.jsonl` every step's figures, and
`manifest.json` every file's checksum.
"""


def _sources_section(spec: Spec, staged: Staged) -> str:
    # The code block is an indented one, which no backticks in a source's name can end.
    table = textwrap.indent("\n".join(share_table(spec.data, staged.data)), "    ")
    return f"## Data\n\nThe sources were mixed in these shares:\n\n{table}\n"


def _preferences_section(spec: Spec, history: Sequence[StepMetrics], step: int) -> str:
    lines = [line.plain() for line in history if line.step <= step]
    evaluated = [line for line in lines if "evalLoss" in line]
    rows = ["| data | reward accuracy | reward margin |", "|---|---|---|"]
    for title, source, prefix in (("batch of step", lines, "reward"), ("validation at step", evaluated, "evalReward")):
        for line in source[-1:]:
            margin = f"{line[f'{prefix}Margin']:.3g}" if f"{prefix}Margin" in line else ""
            rows.append(f"| {title} {line['step']} | {line[f'{prefix}Accuracy']:.1%} | {margin} |")
    reference = ", with the model that the job began with as the reference" if spec.needs_reference else ""
    return "\n".join([f"## Preferences\n\nIt was tuned with `{spec.objective_type}`{reference}.\n", *rows, ""])


def _scores_section(spec: Spec, scores: Scores) -> str:
    lines = ["## Scores\n", *score_table(scores), ""]
    regression = regression_notice(scores)
    if regression:
        lines.append(f"**{regression}.**\n")
    if any(score.low is not None for score in scores.values()):
        rows = "`data.test`" if spec.data.test else "the validation data"
        lines.append(f"Graders scored greedy answers to {rows}, which `final/predictions.jsonl` lists.")
    base = "the base model with `lora.initFrom`" if spec.lora.init_from else "the base model"
    direction = "Lower is better for `evalLoss`." if EVAL_LOSS in scores else "Higher is better."
    lines.append(f"The comparison is with {base}. {direction}\n")
    return "\n".join(lines)


def _front_matter(staged: Staged, is_adapter: bool, is_loadable: bool) -> str:
    """Returns the metadata that the Hugging Face Hub reads."""
    lines = []
    if staged.provenance.model_revision:  # Only a model from the Hub has one.
        lines.append(f"base_model: {json.dumps(staged.model_name)}")
    if is_loadable:
        lines.append("library_name: peft" if is_adapter else "library_name: transformers")
    lines.append("pipeline_tag: text-generation")
    lines.append("tags: [lora, tunelet]" if is_adapter else "tags: [tunelet]")
    return "\n".join(["---", *lines, "---\n"])


def _summary(description: str, spec: Spec, staged: Staged, step: int) -> str:
    counts = staged.data
    if spec.graph_prefix:
        description += " with a graph prefix"
    skipped = f", {counts.skipped} skipped as bad" if counts.skipped else ""
    summary = (
        f"{description}, trained with Tunelet for {step} of {staged.total_steps} steps on {counts.examples} examples\n"
        f"({counts.rows} rows read, {counts.truncated} truncated, {counts.dropped} dropped{skipped})."
    )
    if counts.validation_examples:
        summary += f" It was evaluated on {counts.validation_examples} more."
    if spec.evaluation.keep_best:
        summary += "\nThe job's `final/` is the step with the lowest `evalLoss`."
    return summary + "\n"


def model_card(
    job: FineTuneJob,
    staged: Staged,
    step: int,
    output_format: Format | None = None,
    dtype: str | None = None,
    history: Sequence[StepMetrics] = (),
    scores: Scores | None = None,
) -> str:
    """Returns the model card of the export of `step` or, given `output_format`, of that format's folder.

    `dtype` is that of the frozen weights in training.
    """
    spec = job.spec.resolved()
    name = job.metadata.name
    is_adapter = spec.method == "lora" and output_format is None
    is_loadable = output_format is None or output_format.is_transformers_model
    if output_format:
        description = output_format.description
    elif is_adapter:
        description = "A LoRA adapter"
    else:
        description = "A fully tuned model"

    sections = [
        _front_matter(staged, is_adapter, is_loadable),
        f"# {name}\n",
        _summary(description, spec, staged, step),
    ]
    if scores:
        sections.append(_scores_section(spec, scores))
    if is_loadable:
        sections.append(usage_sections(name, spec, staged, is_adapter, dtype))
    usage = output_format.usage(name, spec) if output_format else None
    if usage:
        sections.append(usage)
    if spec.objective:
        sections.append(_preferences_section(spec, history, step))
    if staged.data.sources:
        sections.append(_sources_section(spec, staged))
    sections.append(_training_section(spec, staged))
    return "\n".join(sections)
