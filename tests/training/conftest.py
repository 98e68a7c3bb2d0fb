from functools import cache

import pytest

from tests.kit import tiny


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a family's tiny model."""
    return cache(lambda family, **settings: tiny.save_model(tmp_path_factory.mktemp(family), family, **settings))
