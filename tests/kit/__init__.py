import pytest

pytest.register_assert_rewrite("tests.kit.llama_cpp", "tests.kit.results")
