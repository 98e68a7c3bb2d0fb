import pytest


@pytest.fixture(params=["directory", "s3"])
def place(request, tmp_path):
    """The `output` and `storage` of a manifest, for each kind of store."""
    if request.param == "directory":
        return {"output": {"uri": str(tmp_path / "run1")}}
    uri = f"s3://{request.getfixturevalue('bucket')}/run1"
    return {"output": {"uri": uri}, "storage": {"endpoint": request.getfixturevalue("minio")}}
