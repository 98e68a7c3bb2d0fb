"""A job's identity: the fields that decide what it learns.

They are immutable once training has begun, and an output belongs to one set of their values. Only the length may grow.
"""

import hashlib
import json
from typing import Any

from tunelet_api.spec import Spec

FIELDS = (
    "model.uri",
    "model.revision",
    "model.dtype",
    "model.quantization",
    "model.ropeScaling",
    "method",
    "objective",
    "lora.rank",
    "lora.alpha",
    "lora.dropout",
    "lora.targets",
    "lora.experts",
    "lora.rslora",
    "lora.dora",
    "lora.rankPattern",
    "lora.alphaPattern",
    "lora.modulesToSave",
    "lora.bias",
    "lora.initFrom",
    "graphPrefix",
    "data.train",
    "data.sources",
    "data.validation",
    "data.validationFraction",
    "data.format",
    "data.columns",
    "data.systemPrompt",
    "data.chatTemplate",
    "data.templateArguments",
    "data.lossOn",
    "data.maxLength",
    "data.overlong",
    "data.onBadRow",
    "data.shuffle",
    "training.epochs",
    "training.maxSteps",
    "training.globalBatchSize",
    "training.learningRate",
    "training.schedule",
    "training.warmupRatio",
    "training.warmupSteps",
    "training.weightDecay",
    "training.maxGradNorm",
    "training.seed",
    "evaluation.keepBest",
    "evaluation.earlyStopping",
)
LENGTH = ("training.epochs", "training.maxSteps")
IMMUTABLE = (*FIELDS, "output.uri")


def spec_from(settings: dict[str, Any]) -> Spec:
    """Rebuilds a spec from the `settings` in a folder manifest. It lacks the job's layout and storage."""
    spec: dict[str, Any] = {"model": {"uri": "\0"}, "data": {"train": ["\0"]}, "output": {"uri": "\0"}}
    for field, value in settings.items():
        section, _, name = field.rpartition(".")
        parent = spec.setdefault(section, {}) if section else spec
        parent[name] = value
    return Spec.model_validate(spec)


_DEFAULTS = spec_from({})


def _values(spec: Spec) -> dict[str, Any]:
    plain = spec.resolved().plain()
    values = {}
    for field in FIELDS:
        section, _, name = field.rpartition(".")
        parent = plain[section] if section else plain
        values[field] = parent.get(name)
    return values


def settings(spec: Spec) -> dict[str, Any]:
    """Returns the identity fields that differ from their defaults, by dotted name.

    Defaults are left out so that a field added later changes no stored job's identity.
    """
    defaults = _values(_DEFAULTS)
    return {field: value for field, value in _values(spec).items() if value != defaults[field]}


def differences(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    """Returns the names of the fields in which two results of `settings` differ."""
    return sorted(field for field in theirs.keys() | ours.keys() if theirs.get(field) != ours.get(field))


def is_longer(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Returns whether one result of `settings` is the other with only the length of training raised."""
    if not set(differences(theirs, ours)) <= set(LENGTH):
        return False
    our_steps = ours.get("training.maxSteps")
    their_steps = theirs.get("training.maxSteps")
    if our_steps or their_steps:
        return bool(our_steps and their_steps and our_steps > their_steps)
    default = _DEFAULTS.training.epochs
    return bool(ours.get("training.epochs", default) > theirs.get("training.epochs", default))


def without_source_names(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a result of `settings` without the sources' URIs and names, which change when the same files move."""
    if "data.sources" not in settings:
        return settings
    sources = [source | {"uri": None, "name": None} for source in settings["data.sources"]]
    return settings | {"data.sources": sources}


def digest(value: Any) -> str:
    """Returns the SHA-256 of a value's JSON, with sorted keys."""
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
