"""The ConfigMap with a suspended job's log."""

import pytest

from tests.kit.fake_cluster import FakeCluster, pod
from tunelet_operator.resources.saved_log import MAX_LINES, config_map


@pytest.mark.parametrize("text", ["short", "é" * 500], ids=["too many lines", "too many bytes"])
def test_a_long_log_keeps_its_last_whole_lines_says_so_and_fits(text):
    lines = [f"{number:09} {text}\n" for number in range(MAX_LINES + 1)]
    logs = dict.fromkeys(("stage", "sidecar", "trainer"), "".join(lines))
    data = config_map(FakeCluster().owner, pod(0), logs)["data"]
    assert len("".join(data.values()).encode()) < 2**20
    notice, *kept = data["trainer"].splitlines(keepends=True)
    assert kept == lines[-len(kept) :]
    assert notice == f"{kept[0][:9]} [The container's earlier lines were not saved.]\n"
