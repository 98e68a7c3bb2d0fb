"""Builds the CustomResourceDefinition by reducing the models' JSON schema to Kubernetes' structural subset."""

from collections.abc import Iterable
from typing import Any

from tunelet_api import identity, spec
from tunelet_api.schema import Rule
from tunelet_api.status import Status

Schema = dict[str, Any]

_COLUMNS = (
    ("Phase", "string", ".status.phase"),
    ("Step", "integer", ".status.progress.step"),
    ("Of", "integer", ".status.progress.totalSteps"),
    ("Loss", "number", ".status.progress.loss"),
    ("Score", "string", ".status.score"),
    ("ETA", "string", ".status.eta"),
    ("Age", "date", ".metadata.creationTimestamp"),
)
_WIDE_COLUMNS = (
    ("Restarts", "integer", ".status.restarts"),
    ("Reason", "string", '.status.conditions[?(@.type=="Running")].reason'),
    ("Output", "string", ".status.outputUri"),
)

_HAS_FAILED = "oldSelf.status.phase == 'Failed'"
# Steps that no checkpoint holds are gone once the job has failed. Until then, its pods would store them as they stop.
_HAS_BEGUN = (
    "has(oldSelf.status) && has(oldSelf.status.phase) && ("
    "has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) "
    "|| oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] "
    "|| (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0))"
)


def _add_rules(schema: Schema, rules: Iterable[Rule]) -> None:
    for rule in rules:
        schema.setdefault("x-kubernetes-validations", []).append({"rule": rule.cel, "message": rule.message})


def _structural(node: Schema, definitions: Schema, with_defaults: bool) -> Schema:
    """Converts a node of pydantic's schema: references are inlined, nulls and titles dropped, and CEL rules added."""
    node = dict(node)
    if "anyOf" in node:
        (only,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        node = only | node
    if "$ref" in node:
        name = node.pop("$ref").rpartition("/")[2]
        node = definitions[name] | node
        _add_rules(node, getattr(getattr(spec, name, None), "rules", ()))
        if "default" in node:
            node["default"] = node["default"] and {}  # The API server then fills in the fields' defaults.
    node.pop("title", None)
    if node.get("default") is None or not with_defaults:
        node.pop("default", None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in node:
            node[bound] = node[exclusive]
            node[exclusive] = True
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "properties" in node:
        node.pop("additionalProperties", None)
        node["properties"] = {
            name: _structural(child, definitions, with_defaults) for name, child in node["properties"].items()
        }
    for key in node.keys() & {"items", "additionalProperties"}:
        node[key] = _structural(node[key], definitions, with_defaults)
    return node


def _edit_rule(field: str) -> Schema:
    """Returns the rule that forbids changing a field once training has begun.

    It is set on the whole object, because only there can a rule read the status.
    """
    new = f"self.spec.{field}"
    old = f"oldSelf.spec.{field}"
    allowed = [f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))", f"!({_HAS_BEGUN})"]
    message = f"{field} is immutable once training has begun: apply a job with another name and another output"
    if field in identity.LENGTH:
        is_raised = f"has({new}) && has({old}) && {new} > {old}"
        message = f"once training has begun, {field} can only be raised, and not with output.overwrite"
        if field == "training.epochs":
            is_raised += " && !has(self.spec.training.maxSteps)"
            message += " or training.maxSteps"
        # A failed job may go back to its earlier length. With `overwrite`, its pods would delete the result.
        allowed.append(f"(!self.spec.output.overwrite && (({is_raised}) || {_HAS_FAILED}))")
    return {"rule": " || ".join(allowed), "message": message, "fieldPath": f".spec.{field}"}


def spec_schema() -> Schema:
    """Returns the structural schema of `spec`, with its defaults and CEL rules."""
    source = spec.Spec.model_json_schema()
    schema = _structural(source, source.pop("$defs"), with_defaults=True)
    _add_rules(schema, (*spec.Spec.rules, *spec.CLUSTER_RULES))
    for field in identity.IMMUTABLE:
        section, _, name = field.rpartition(".")
        parent = schema["properties"][section] if section else schema
        note = "Can only be raised" if field in identity.LENGTH else "Immutable"
        parent["properties"][name]["description"] += f" {note} once training has begun."
    return schema | {"description": "What to train, on what, and where the result goes."}


def status_schema() -> Schema:
    """Returns the structural schema of `status`."""
    source = Status.model_json_schema()
    return _structural(source, source.pop("$defs"), with_defaults=False) | {"description": "The job's state, and why."}


def _printer_column(name: str, json_type: str, path: str) -> Schema:
    return {"name": name, "type": json_type, "jsonPath": path}


def crd() -> Schema:
    """Returns the CustomResourceDefinition of FineTuneJob."""
    columns = [_printer_column(*column) for column in _COLUMNS]
    wide = [_printer_column(*column) | {"priority": 1} for column in _WIDE_COLUMNS]
    schema = {
        "type": "object",
        "description": "Fine-tunes a language model and publishes the result in object storage.",
        "required": ["spec"],
        "properties": {"spec": spec_schema(), "status": status_schema()},
        "x-kubernetes-validations": [_edit_rule(field) for field in identity.IMMUTABLE],
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{spec.PLURAL}.{spec.GROUP}"},
        "spec": {
            "group": spec.GROUP,
            "scope": "Namespaced",
            "names": {"kind": spec.KIND, "plural": spec.PLURAL, "singular": spec.KIND.lower(), "shortNames": ["ftj"]},
            "versions": [
                {
                    "name": spec.VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": columns + wide,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }
