import pytest

from tests.kit.stores import OBJECT_STORES, S3_SERVERS, new_output


@pytest.fixture(params=S3_SERVERS)
def s3_sections(request):
    """The `output` and `storage` sections of a job manifest, for a new bucket on each S3 server."""
    return new_output(request, request.param)


@pytest.fixture(params=OBJECT_STORES)
def bucket_sections(request):
    """The same, on each object store."""
    return new_output(request, request.param)


@pytest.fixture(params=["directory", *OBJECT_STORES])
def output_sections(request):
    """The same, on each type of store."""
    return new_output(request, request.param)
