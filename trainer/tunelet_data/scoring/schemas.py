"""Validates JSON against a user's schema, which may refer only to its own parts."""

from collections.abc import Callable
from typing import Any


def validator_for(schema: dict[str, Any]) -> Callable[[Any], bool]:
    """Returns the test that a value fits the schema. Raises a ValueError that completes "the schema ..."."""
    import jsonschema  # Most jobs need not wait for this import.
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    default = jsonschema.Draft202012Validator
    is_named = isinstance(schema.get("$schema"), str)
    validator_class = jsonschema.validators.validator_for(schema, default) if is_named else default
    try:
        validator_class.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"is not valid at {error.json_path}: {error.message}") from None

    registry: Registry[Any] = Registry()  # Unlike the default one, it downloads nothing.
    root = DRAFT202012.detect(schema).create_resource(schema)
    pending = [(root, registry.resolver_with_root(root))]
    while pending:
        resource, resolver = pending.pop()
        keywords = resource.contents if isinstance(resource.contents, dict) else {}
        for reference in filter(None, (keywords.get("$ref"), keywords.get("$dynamicRef"))):
            try:
                resolver.lookup(reference)
            except (Unresolvable, TypeError, ValueError):
                raise ValueError(f"refers to {reference}, which is not part of it; put that under $defs") from None
        pending += [(part, resolver.in_subresource(part)) for part in resource.subresources()]
    return validator_class(schema, registry=registry).is_valid
