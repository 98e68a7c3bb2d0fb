"""Validates a resumed or finished job against the provenance that its first attempt recorded."""

from pathlib import Path

import numpy as np

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import FINAL, TRAINED_ON, Manifest, Provenance, StepMetrics
from tunelet_data.sampler import is_due, step_examples
from tunelet_data.token_store import Examples
from tunelet_model.fingerprint import check_base, fingerprint
from tunelet_pod.mounts import is_mounted
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.stage.model_files import ModelSource, fetch_model, stage_model
from tunelet_sidecar.storage.store import sha256_of

_CONFIG_AND_TOKENIZER = (
    *("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken"),
)
_TEMPLATE = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")


def model_checksums(spec: Spec, model_dir: Path) -> dict[str, str]:
    """Returns the SHA-256 of the model's configuration and tokenizer files, and its chat template if that is used."""
    patterns = list(_CONFIG_AND_TOKENIZER)
    if spec.data.chat_template == "auto":
        patterns += _TEMPLATE
    matches = {path for pattern in patterns for path in model_dir.glob(pattern)}
    files = sorted(path for path in matches if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(model_dir).as_posix(): sha256_of(path) for path in files}


def model_fingerprint(spec: Spec, model: ModelSource, earlier: Provenance | None) -> str:
    """Returns the model's fingerprint. By range that takes a request for each tensor, so it is not computed twice."""
    if earlier and earlier.model_fingerprint and is_mounted(model.folder):
        is_same_version = (model.revision, model.version) == (earlier.model_revision, earlier.model_version)
        if is_same_version:
            return earlier.model_fingerprint
    return fingerprint(model.folder, spec.model.uri)


def check_model(spec: Spec, model: ModelSource, earlier: Provenance) -> None:
    """Refuses a model that differs in anything that the earlier run has recorded."""
    if earlier.model_fingerprint not in (None, model_fingerprint(spec, model, earlier)):
        used_by = "adapter learned on" if spec.method == "lora" else "job began with"
        raise JobError(Reason.MODEL_CHANGED, f"{spec.model.uri} has other weights than those that the {used_by}")
    if earlier.model_files is None:
        return
    differences = model_checksums(spec, model.folder).items() ^ earlier.model_files.items()
    if differences:
        changed = ", ".join(sorted({name for name, _ in differences}))
        raise JobError(Reason.MODEL_CHANGED, f"{spec.model.uri} has another {changed} than the job began with")


def check_model_of_result(work: WorkDir, output: Output, final: Manifest) -> None:
    """Refuses to report `final/` as the result for a model that has been replaced since. A removed model is fine."""
    spec = work.job.spec
    earlier = final.provenance
    if earlier.model_revision:  # The commit is pinned.
        return
    try:
        version = fetch_model(spec, work.inputs, None, weights=False).version
        if version and version == earlier.model_version:
            return
        model = stage_model(work, None)
    except JobError as error:
        log.warning("The model is not compared with the one that the job began with: %s", error)
        return
    check_model(spec, model, earlier)
    if earlier.model_fingerprint is None and TRAINED_ON in final.files:
        output.fetch(FINAL, final, [TRAINED_ON], work.scratch / FINAL)
        check_base(work.scratch / FINAL, model.folder, spec.model.uri)


def cadence_notices(spec: Spec, history: list[StepMetrics], epoch_steps: int) -> list[str]:
    """Returns a notice if the steps in `history` were evaluated at another cadence than the job's.

    The cadence may be edited between attempts, although with `keepBest` the evaluated steps decide `final/`.
    """
    if not spec.evaluation.keep_best:
        return []
    # The last step's evaluation may have been interrupted, or have been the one at the end of training.
    if all((line.eval_loss is not None) == is_due(line.step, epoch_steps, spec.evaluation) for line in history[:-1]):
        return []
    return [
        f"Steps up to {history[-1].step} were evaluated at another cadence, so evaluation.keepBest may keep another "
        "step than a new job would"
    ]


def label_notices(spec: Spec, history: list[StepMetrics], examples: Examples) -> list[str]:
    """Returns a notice if the steps in `history` had other tokens than the same files give now.

    The files and the settings are known to be the same, so it is a new release that reads or labels them differently.
    """
    lengths = examples.lengths
    supervised = np.array([np.count_nonzero(examples[index].loss_mask) for index in range(len(examples))])
    for line in reversed(history):
        batch = step_examples(line.step, len(examples), spec)
        tokens = lengths[batch].sum()
        supervised_tokens = supervised[batch].sum()
        if (tokens, supervised_tokens) != (line.tokens, line.supervised_tokens):
            return [
                f"This release labels the same data differently: step {line.step} trained {line.supervised_tokens} of "
                f"{line.tokens} tokens, and would now train {supervised_tokens} of {tokens}. Later steps use the new "
                "labels"
            ]
    return []
