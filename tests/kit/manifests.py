from tunelet_api.spec import FineTuneJob


def manifest(name="test", **sections):
    """Each given section is laid over a smallest valid job."""
    spec = {
        "model": {"uri": "s3://bucket/model"},
        "data": {"train": ["s3://bucket/train.jsonl"]},
        "output": {"uri": "s3://bucket/out"},
    }
    for section, value in sections.items():
        spec[section] = spec.get(section, {}) | value if isinstance(value, dict) else value
    return {"apiVersion": "tunelet.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": name}, "spec": spec}


def spec_of(**sections):
    return FineTuneJob.model_validate(manifest(**sections)).spec.resolved()


# Sections that break one rule each, and what both `tunelet validate` and the API server then say.
BROKEN_RULES = [
    ({"model": {"uri": "gs://bucket/model"}}, "uri must be hf://, s3:// or a path"),
    ({"model": {"revision": "v2"}}, "revision applies only to an hf:// model"),
    ({"data": {"train": ["s3://a/b.csv", "https://c/d.csv"]}}, "each of train must be hf://, s3:// or a path"),
    ({"data": {"columns": {"messages": "a", "prompt": "b"}}}, "name either messages, or prompt and completion"),
    ({"data": {"format": "messages", "columns": {"prompt": 0}}}, "format messages has no prompt or completion column"),
    (
        {"data": {"format": "promptCompletion", "columns": {"messages": "a"}}},
        "format promptCompletion has no messages column",
    ),
    ({"training": {"warmupRatio": 0.1, "warmupSteps": 0}}, "set at most one of warmupRatio, warmupSteps"),
    ({"checkpoint": {"everySteps": 5, "perEpoch": 2}}, "set at most one of everySeconds, everySteps, perEpoch"),
    ({"output": {"uri": "hf://me/adapter"}}, "uri must be s3:// or a path"),
]
