import shutil

import pytest

from tests.kit.work import placement
from tunelet_api.reasons import JobError
from tunelet_pod.space import Space, require_space

GIB = 2**30
# What the downward API gives where every container that asks for nothing gets 1 GiB.
AUTOPILOT = {"disk_request": GIB, "disk_limit": GIB, "sidecar_disk": GIB, "stage_disk": GIB}


@pytest.fixture(autouse=True)
def disk_of_100_gib(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=100 * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


@pytest.mark.parametrize(
    ("variables", "capacity", "setting"),
    [
        ({}, 100, None),
        ({"disk_request": 0, "disk_limit": 80 * GIB}, 100, "resources.requests.ephemeral-storage"),
        (AUTOPILOT, 2, "resources.limits.ephemeral-storage"),
        (AUTOPILOT | {"stage_disk": 50 * GIB}, 50, "resources.limits.ephemeral-storage"),
        ({"disk_request": 0, "work_size_limit": 7 * GIB}, 7, "the sizeLimit of the volume `work`"),
    ],
)
def test_the_tightest_bound_counts(variables, capacity, setting, tmp_path):
    space = Space.of(placement(tmp_path).model_copy(update=variables))
    assert space.capacity == capacity * GIB
    assert space.setting == setting


def test_a_download_is_refused_with_the_setting_that_fits_it_and_what_is_there(tmp_path, monkeypatch):
    work = tmp_path / "work"
    work.mkdir()
    for name, value in placement(work).model_copy(update=AUTOPILOT).environment().items():
        monkeypatch.setenv(name, value)
    with (work / "earlier").open("wb") as file:
        file.truncate(GIB)
    require_space(work / "inputs", GIB, "s3://bucket/data")
    with pytest.raises(JobError, match=r"needs 2\.5 GiB .* Set resources\.limits\.ephemeral-storage to 4Gi") as refusal:
        require_space(work / "inputs", 3 * GIB // 2, "s3://bucket/data")
    assert refusal.value.reason == "OutOfDisk"

    require_space(tmp_path / "cache", 99 * GIB, "s3://bucket/model")
    with pytest.raises(JobError, match=r"cache has 100\.0 GiB free") as refusal:
        require_space(tmp_path / "cache", 101 * GIB, "s3://bucket/model")
    assert refusal.value.reason == "StorageFull"
