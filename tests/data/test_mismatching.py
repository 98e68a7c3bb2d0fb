"""KTO's mismatched pairs."""

import numpy as np
import pytest

from tunelet_data.example import Example, paired
from tunelet_data.mismatching import mismatched, partners


@pytest.mark.parametrize(
    ("batch_size", "expected"), [(2, [1, 0, 3, 2, 3]), (3, [2, 0, 1, 4, 3]), (1, [4, 0, 1, 2, 3]), (9, [4, 0, 1, 2, 3])]
)
def test_no_example_is_its_own_partner(batch_size, expected):
    order = np.array([3, 0, 4, 1, 2])
    assert partners(order, batch_size)[order].tolist() == order[expected].tolist()


def sequence(prompt, answer):
    return Example(np.array(prompt + answer, np.int32), np.arange(len(prompt + answer)) >= len(prompt))


def test_a_prompt_gets_each_answer_of_its_partner_up_to_the_limit():
    partner = paired(sequence([9], [4, 5, 6]), sequence([9], [7]))
    answers = mismatched(sequence([1, 2], [3]).labelled(False), partner, max_length=4).answers()
    assert [answer.ids.tolist() for answer in answers] == [[1, 2, 4, 5], [1, 2, 7]]
    assert [answer.ids[answer.loss_mask].tolist() for answer in answers] == [[4, 5], [7]]
