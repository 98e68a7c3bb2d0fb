"""Which folders of an output are no longer needed."""

from collections.abc import Iterable, Mapping

from tunelet_api.stored import CHECKPOINTS, EXPORTS, RECEIPTS, step_folder


def kept_steps(checkpoints: Mapping[int, bool], keep: int) -> list[int]:
    return sorted(step for step, complete in checkpoints.items() if complete)[-keep:]


def obsolete(checkpoints: Mapping[int, bool], exports: Iterable[int], receipts: Iterable[int], keep: int) -> list[str]:
    """`checkpoints` tells for each step whether it is complete.

    Pods upload in step order, so only a folder beyond the newest complete one can still be in the making.
    """
    kept = kept_steps(checkpoints, keep)
    if not kept:
        return []
    return [
        *(step_folder(RECEIPTS, step) for step in receipts if step <= kept[-1]),
        *(step_folder(EXPORTS, step) for step in exports if step < kept[-1] and step not in kept),
        *(step_folder(CHECKPOINTS, step) for step in checkpoints if step < kept[-1] and step not in kept),
    ]
