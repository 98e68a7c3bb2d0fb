"""KTO's mismatched pairs: one example's prompt with another's answers. They estimate the KL divergence."""

import numpy as np
from numpy.typing import NDArray

from tunelet_data.example import Example, joined


def partners(order: NDArray[np.int64], batch_size: int) -> NDArray[np.int64]:
    """Returns for each example the one whose answers it gets: the one before it in its batch of `order`.

    A batch's first example gets the batch's last or, if it is alone, the one before it in `order`.
    """
    before = np.arange(len(order)) - 1
    firsts = np.arange(0, len(order), batch_size)
    lasts = np.minimum(firsts + batch_size, len(order)) - 1
    before[firsts] = np.where(lasts > firsts, lasts, firsts - 1)
    partner_of = np.empty_like(order)
    partner_of[order] = order[before]
    return partner_of


def mismatched(example: Example, partner: Example, max_length: int) -> Example:
    """Returns the prompt of `example` with each answer of `partner`. Of several sequences, the first is used."""
    own = example.sequences()[0]
    prompt = own.ids[: own.loss_mask.argmax()]
    answers = []
    for answer in partner.answers():
        sequence = answer.sequences()[0]
        start = sequence.loss_mask.argmax()
        ids = np.concatenate([prompt, sequence.ids[start:]])
        loss_mask = np.pad(sequence.loss_mask[start:], (len(prompt), 0))
        answers.append(Example(ids[:max_length], loss_mask[:max_length], example.prefix))
    return joined(answers, desirable=1)
