"""Holding out and repeating the examples of several sources."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kit.manifests import mixed, spec_of
from tunelet_api.reasons import JobError
from tunelet_data.mixing import mix


def mix_of(sizes, repeats, seed=0, **settings):
    sources = [{"uri": "/a.csv", "repeat": repeat} for repeat in repeats]
    return mix(sizes, spec_of(data=mixed(*sources, **settings), training={"seed": seed}))


@given(
    sources=st.lists(st.tuples(st.integers(6, 200), st.floats(0.001, 5)), min_size=1, max_size=4),
    fraction=st.none() | st.floats(0.001, 0.9),
)
def test_each_source_is_repeated_evenly_and_no_held_out_example_is_trained_on(sources, fraction):
    sizes, repeats = zip(*sources, strict=True)
    result = mix_of(sizes, repeats, validationFraction=fraction)
    held_out = set(result.held_out.tolist())
    assert len(held_out) == len(result.held_out)
    assert bool(held_out) == bool(fraction)
    assert held_out.isdisjoint(result.train.tolist())

    first = 0
    for size, repeat, indices in zip(sizes, repeats, result.by_source(), strict=True):
        kept = set(range(first, first + size)) - held_out
        visits = Counter(indices.tolist())
        assert size - len(kept) == pytest.approx(size * (fraction or 0), abs=1)
        assert visits.keys() <= kept
        assert len(indices) == max(1, round(len(kept) * repeat))
        assert {visits[index] for index in kept} <= {int(repeat), int(repeat) + 1}
        first += size


def test_a_fraction_of_a_source_is_drawn_from_all_of_it_with_the_seed():
    drawn = mix_of([1000], [0.1]).train
    assert 400 < drawn.mean() < 600
    assert drawn.tolist() == mix_of([1000], [0.1]).train.tolist()
    assert drawn.tolist() != mix_of([1000], [0.1], seed=1).train.tolist()


def test_the_validation_rows_do_not_depend_on_the_repeats():
    """So that two mixes of the same sources can be compared by their evalLoss."""
    one = mix_of([50, 30], [1, 1], validationFraction=0.2)
    other = mix_of([50, 30], [0.3, 4], validationFraction=0.2)
    assert one.held_out.tolist() == other.held_out.tolist()


def test_a_source_of_one_example_keeps_it():
    result = mix_of([1, 10], [3, 1], validationFraction=0.6)
    assert result.counts == [3, 4]


def test_sources_that_cannot_spare_an_example_are_refused():
    with pytest.raises(JobError, match="validationFraction leaves none"):
        mix_of([1, 1], [5, 5], validationFraction=0.5)


def test_repeats_beyond_the_limit_are_refused_before_they_take_memory():
    with pytest.raises(JobError, match="add 999,000,000,000 examples"):
        mix_of([10**9], [1000])


def test_data_train_is_split_as_stored_checkpoints_expect_and_one_source_is_split_alike():
    order = np.random.RandomState(7).permutation(23)
    of_train = mix([23], spec_of(data={"validationFraction": 0.2}, training={"seed": 7}))
    for result in (of_train, mix_of([23], [1], seed=7, validationFraction=0.2)):
        assert result.train.tolist() == sorted(order[:18])
        assert result.held_out.tolist() == sorted(order[18:])
