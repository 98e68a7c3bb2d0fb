import pytest

from tunelet_sidecar.storage import cloud_client, s3_client


@pytest.fixture
def fresh_clients():
    """Keeps a test that changes the credentials from sharing cached clients with other tests."""
    s3_client.forget_credentials()
    cloud_client.forget_credentials()
    yield
    s3_client.forget_credentials()
    cloud_client.forget_credentials()
