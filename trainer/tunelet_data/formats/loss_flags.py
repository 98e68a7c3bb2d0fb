"""Reads the flags with which trainers put a turn into the loss, or leave it out."""

from typing import Any

from tunelet_data.formats.notices import RowNotices
from tunelet_data.readers.values import data_error, flag_of, has_value

# For each key, the value that means "train on this".
_TRAINED_IF = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "learn"), True),
    "masked": False,
}
_CHARACTER_RANGES = ("train_detail", "training_detail")


def take_loss_flag(source: dict[Any, Any], location: str, label: str) -> bool | None:
    """Removes the flags of a message or a part. Returns False if any excludes it, and None if it has none.

    Apart from `weight`, a key whose value is no flag, such as a measured `loss`, is left to be named as unused.
    """
    verdicts = []
    for key in [key for key in source if key in _TRAINED_IF]:
        flag = flag_of(source[key])
        if flag is not None:
            del source[key]
            verdicts.append(flag == _TRAINED_IF[key])
        elif key == "weight" and has_value(source[key]):
            raise data_error(location, f"{label}.weight must be 0 or 1")
    return all(verdicts) if verdicts else None


def refuse_character_ranges(message: dict[Any, Any], location: str, label: str, notices: RowNotices) -> None:
    """Raises if a message excludes ranges of its characters from the loss, as Axolotl's rows can."""
    for key in _CHARACTER_RANGES:
        spans = message.get(key)
        if not isinstance(spans, list):
            continue
        for span in spans:
            if isinstance(span, dict) and flag_of(span.get("train")) is False:
                refuse_partly_masked(location, f"{label}.{key}", notices)


def refuse_partly_masked(location: str, label: str, notices: RowNotices) -> None:
    """Refuses a turn of which only a piece is to be trained."""
    notices.refuse_new_run(
        location, f"{label} excludes a piece of a turn from the loss; a turn is trained whole or not"
    )
