"""A URI with credentials in it is refused in every field, by a message that does not quote it."""

import pytest
from pydantic import ValidationError

from tests.kit.credentials import IN_EVERY_FIELD, WITH_CREDENTIALS, WITHOUT_CREDENTIALS
from tests.kit.manifests import spec_of
from tunelet_api.crd import spec_schema


def uri_fields(schema, prefix=""):
    for name, child in schema.get("items", schema).get("properties", {}).items():
        if child.get("items", child).get("maxLength") == 1024:
            yield prefix + name
        yield from uri_fields(child, f"{prefix}{name}.")


def test_every_uri_field_is_tried():
    assert set(uri_fields(spec_schema())) - {"storage.endpoint"} == set(IN_EVERY_FIELD)


@pytest.mark.parametrize(
    "sections", [*IN_EVERY_FIELD.values(), *({"data": {"train": ["/a.csv", uri]}} for uri in WITH_CREDENTIALS)]
)
def test_credentials_are_refused_and_not_quoted(sections):
    with pytest.raises(ValidationError, match="hold no credentials") as refusal:
        spec_of(**sections)
    assert "hunter2" not in str(refusal.value)


def test_an_endpoint_with_credentials_is_refused_and_not_quoted():
    with pytest.raises(ValidationError, match="endpoint") as refusal:
        spec_of(storage={"endpoint": "https://KEY:hunter2@store.example"})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("uri", WITHOUT_CREDENTIALS)
def test_an_at_sign_elsewhere_is_accepted(uri):
    assert spec_of(data={"train": [uri]}).data.train == [uri]
