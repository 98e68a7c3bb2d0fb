"""Works out what `model.ropeScaling` changes in a language model's configuration."""

from collections.abc import Mapping
from typing import Any

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import RopeScaling

_UNSCALED = "original_max_position_embeddings"
# Of a model with rope parameters for each type of layer, transformers too scales only those that see the whole context.
_FULL_ATTENTION = "full_attention"
_REQUIRED = {"llama3": ("low_freq_factor", "high_freq_factor"), "longrope": ("short_factor", "long_factor")}


def refusal(problem: str) -> JobError:
    """Returns the error for a scaling that cannot be applied."""
    return JobError(Reason.INVALID_SPEC, f"model.ropeScaling does not fit this model: {problem}")


def scaled_part(rope_parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the parameters that a scaling applies to, or nothing if the model has none."""
    parameters = rope_parameters or {}
    return dict(parameters if "rope_type" in parameters else parameters.get(_FULL_ATTENTION) or {})


def _check_values(parameters: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Refuses values about which transformers only warns."""
    for name in _REQUIRED.get(parameters["rope_type"], ()):
        if name not in parameters:
            raise refusal(f"rope_type {parameters['rope_type']} needs {name}")
    if (parameters.get("beta_fast") or 32) <= (parameters.get("beta_slow") or 1):
        raise refusal("beta_fast must be above beta_slow")
    if parameters["rope_type"] == "llama3" and parameters["high_freq_factor"] <= parameters["low_freq_factor"]:
        raise refusal("high_freq_factor must be above low_freq_factor")
    if parameters["rope_type"] == "longrope":
        head_dim = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
        frequencies = int(head_dim * parameters.get("partial_rotary_factor", 1)) // 2
        if {len(parameters["short_factor"]), len(parameters["long_factor"])} != {frequencies}:
            raise refusal(f"short_factor and long_factor must have {frequencies} values, one for each frequency")


def scaled_settings(settings: Mapping[str, Any], scaling: RopeScaling) -> dict[str, Any]:
    """Returns the new `rope_parameters` and `max_position_embeddings` for a language model's `settings`.

    Settings that have this scaling already stay as they are.
    """
    own = scaled_part(settings.get("rope_parameters"))
    context = settings.get("max_position_embeddings")
    if not own or not context:
        raise refusal("it has no rotary position embeddings (RoPE) in layers that attend to the whole context")
    if own["rope_type"] not in ("default", scaling.rope_type):
        raise refusal(f"it has learned with rope_type {own['rope_type']}, which {scaling.rope_type} would discard")
    if scaling.factor < (own.get("factor") or 1):
        raise refusal(f"factor replaces its own of {own['factor']:g}, so {scaling.factor:g} would shorten its context")

    parameters = own | scaling.plain()
    parameters.pop("type", None)  # The former name of `rope_type`.
    if scaling.rope_type == "linear":
        unscaled = context / own.get("factor", 1)
    elif scaling.rope_type == "dynamic":
        unscaled = context / scaling.factor  # It reads `max_position_embeddings` as the unscaled context, which stays.
    else:
        unscaled = parameters.setdefault(_UNSCALED, settings.get(_UNSCALED) or context)
    _check_values(parameters, settings)
    if "rope_type" not in settings["rope_parameters"]:
        parameters = settings["rope_parameters"] | {_FULL_ATTENTION: parameters}
    return {"rope_parameters": parameters, "max_position_embeddings": max(context, round(unscaled * scaling.factor))}


def scaled_context(settings: Mapping[str, Any], scaling: RopeScaling) -> int:
    """Returns the longest sequence that the scaled model is meant for."""
    context: int = scaled_settings(settings, scaling)["max_position_embeddings"]
    return round(context * scaling.factor) if scaling.rope_type == "dynamic" else context
