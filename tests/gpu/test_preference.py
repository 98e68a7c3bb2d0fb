"""Preference tuning on a GPU, against the same job on the CPU."""

import pytest

pytestmark = pytest.mark.slow
