"""Job manifests for tests."""

from tunelet_api.spec import FineTuneJob
from tunelet_api.spec.combinations import CONFLICTS


def _update(spec, sections):
    for section, value in sections.items():
        spec[section] = spec.get(section, {}) | value if isinstance(value, dict) else value


def manifest(name="test", **sections):
    """Returns a minimal valid job manifest, with the fields of `sections` added to it. None removes a section."""
    # One endpoint serves one kind of bucket.
    scheme = next((scheme for scheme in ("gs", "az") if f"'{scheme}://" in str(sections)), "s3")
    spec = {
        "model": {"uri": f"{scheme}://bucket/model"},
        "data": {"train": [f"{scheme}://bucket/train.jsonl"]},
        "output": {"uri": f"{scheme}://bucket/out"},
    }
    if "sources" in sections.get("data", {}):
        del spec["data"]["train"]
    _update(spec, sections)
    spec = {name: section for name, section in spec.items() if section is not None}
    return {"apiVersion": "tunelet.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": name}, "spec": spec}


def mixed(*sources, **settings):
    """Returns the section `data` of a job with these sources in place of `train`."""
    return {"train": [], "sources": list(sources), **settings}


def job_manifest(model, data, output, sections):
    """Returns a job manifest with these three URIs, unless `sections` names others."""
    spec = {"model": {"uri": str(model)}, "data": {"train": [str(data)]}, "output": {"uri": str(output)}}
    _update(spec, sections)
    return manifest(**spec)


def spec_of(**sections):
    """Returns the resolved spec of `manifest(**sections)`."""
    return FineTuneJob.model_validate(manifest(**sections)).spec.resolved()


# What the table of combinations means by each of its names.
SETTINGS = {
    "objective.type other than sft": {"objective": {"type": "dpo"}},
    "method: full": {"method": "full"},
    "model.dtype: float16": {"model": {"dtype": "float16"}},
    "model.quantization": {"model": {"quantization": {}}},
    "8-bit quantization": {"model": {"quantization": {"bits": 8}}},
    "lora.experts": {"lora": {"experts": True}},
    "lora.dora": {"lora": {"dora": True}},
    "lora.dropout": {"lora": {"dropout": 0.1}},
    "lora.bias": {"lora": {"bias": "all"}},
    "strategy: fsdp": {"parallel": {"strategy": "fsdp"}},
    "strategy: deepspeed": {"parallel": {"strategy": "deepspeed"}},
    "ZeRO stage 3": {"parallel": {"strategy": "deepspeed", "deepspeed": {"stage": 3}}},
    "expertParallel": {"parallel": {"processesPerNode": 2, "expertParallel": 2}},
    "contextParallel": {"parallel": {"processesPerNode": 2, "contextParallel": 2}},
    "data.packing: false": {"data": {"packing": False}},
    "model.attention: sdpa or eager": {"model": {"attention": "eager"}},
    "expertsOnCpu": {"parallel": {"expertsOnCpu": True}},
    "evaluation.exactMatch": {"evaluation": {"exactMatch": True}, "data": {"validationFraction": 0.1}},
    "output.merged": {"output": {"merged": True}},
    "data.test": {"data": {"test": ["s3://a/test.csv"]}},
    "graphPrefix": {"graphPrefix": {"embeddings": "s3://a/table.npy"}},
    "output.gguf": {"output": {"gguf": {}}},
    "data.lossOn: all": {"data": {"lossOn": "all"}},
}


def together(*names):
    """Returns the sections that have all of these `SETTINGS`."""
    sections = {}
    for name in names:
        _update(sections, SETTINGS[name])
    return sections


def graded(*graders):
    """Returns the sections of a job with these graders."""
    return {"data": {"validationFraction": 0.1}, "evaluation": {"graders": list(graders)}}


_SOURCE = {"uri": "s3://a/b.csv"}
_FORMATS_WITH_OTHER_COLUMNS = (
    ("messages", "prompt", "prompt, input, completion, text"),
    ("sharegpt", "text", "prompt, input, completion, text"),
    ("alpaca", "text", "messages, text"),
    ("promptCompletion", "messages", "messages, text"),
    ("text", "tools", "prompt, input, completion, system, messages, tools"),
)

_READABLE = "hf://, s3://, gs://, az://, pvc:// or a path"

# Sections that break one rule each, and what both `tunelet validate` and the API server then say.
_TESTED = {"test": ["s3://a/test.csv"]}
_VALIDATED = {"validationFraction": 0.1}
_NEEDS_ROWS = "evaluation.graders and .gate need data.test, data.validation or data.validationFraction"
_UNKNOWN_METRIC = (
    "a gate's metric must be a grader's name, or exact, number, json or toolCall; or, with validation data, evalLoss, "
    "exactMatch (with evaluation.exactMatch) or evalRewardAccuracy (in preference tuning)"
)


def _gated(metric):
    return {"evaluation": {"gate": [{"metric": metric, "atLeast": 0.5}]}}


BROKEN_RULES = [
    ({"model": {"uri": "oss://bucket/model"}}, f"uri must be {_READABLE}"),
    (
        {"storage": {"endpoint": "https://KEY:SECRET@store.example"}},
        "endpoint must be an http:// or https:// URL, without credentials or a query",
    ),
    (
        {"output": {"uri": "gs://bucket/out"}, "storage": {"serverSideEncryption": "AES256"}},
        "storage.serverSideEncryption applies only to an output in s3://",
    ),
    ({"storage": {"kmsKeyId": "key"}}, "kmsKeyId needs serverSideEncryption: aws:kms"),
    ({"model": {"revision": "v2"}}, "revision applies only to an hf:// model"),
    *(
        ({"model": {"ropeScaling": {"rope_type": rope_type, "factor": 4} | more}}, message)
        for rope_type, more, message in [
            (
                "linear",
                {"original_max_position_embeddings": 64},
                "only rope_type yarn or llama3 or longrope takes original_max_position_embeddings",
            ),
            ("linear", {"attention_factor": 1.5}, "only rope_type yarn or longrope takes attention_factor"),
            ("dynamic", {"beta_slow": 2}, "only rope_type yarn takes beta_fast, beta_slow"),
            ("yarn", {"low_freq_factor": 2}, "only rope_type llama3 takes low_freq_factor, high_freq_factor"),
            ("yarn", {"long_factor": [1, 2.5]}, "only rope_type longrope takes short_factor, long_factor"),
        ]
    ),
    ({"data": {"train": ["s3://a/b.csv", "https://c/d.csv"]}}, f"each of train must be {_READABLE}"),
    ({"data": {"columns": {"messages": "a", "prompt": "b"}}}, "name either messages, or prompt and completion"),
    ({"data": {"columns": {"text": "a", "system": "b"}}}, "text goes with no other column"),
    *(
        ({"data": {"format": name, "columns": {column: 0}}}, f"format {name} has no such column as {columns}")
        for name, column, columns in _FORMATS_WITH_OTHER_COLUMNS
    ),
    ({"data": {"test": ["https://c/d.csv"]}}, f"each of test must be {_READABLE}"),
    (graded({"type": "json", "ignoreCase": False}), "ignoreCase is for a grader of type exact or regex"),
    (graded({"type": "exact", "tolerance": 0.1}), "tolerance is for a grader of type number"),
    (graded({"type": "exact", "schema": {"type": "object"}}), "schema is for a grader of type json"),
    (graded({"type": "exact", "pattern": "a"}), "pattern is for a grader of type regex"),
    (graded({"type": "exact", "code": "def grade(answer): pass"}), "code is for a grader of type python"),
    (graded({"type": "exact", "timeoutSeconds": 1}), "timeoutSeconds is for a grader of type python"),
    (graded({"type": "regex"}), "a grader of type regex needs pattern"),
    (graded({"type": "python"}), "a grader of type python needs code"),
    (
        graded({"type": "exact", "name": "evalLoss"}),
        "name must not be evalLoss, exactMatch, evalRewardAccuracy, which are Tunelet's own metrics",
    ),
    (
        graded({"type": "exact"}, {"type": "number", "name": "exact"}),
        "two graders have the same name; a grader without a name has that of its type",
    ),
    ({"data": {"train": []}}, "set exactly one of train, sources"),
    ({"data": mixed(_SOURCE, train=["s3://a/c.csv"])}, "set exactly one of train, sources"),
    ({"data": mixed(_SOURCE, {"uri": "oss://a/b.csv"})}, f"uri must be {_READABLE}"),
    ({"data": mixed(_SOURCE | {"columns": {"text": "a", "system": "b"}})}, "text goes with no other column"),
    *(
        (
            {"data": data},
            f"in sources, format {name} has no such column as {columns}; "
            "a source without its own format or columns has those of data",
        )
        for name, column, columns in _FORMATS_WITH_OTHER_COLUMNS
        for data in (
            mixed(_SOURCE | {"format": name}, columns={column: 0}),
            mixed(_SOURCE | {"columns": {column: 0}}, format=name),
        )
    ),
    (
        {"data": {"chatTemplate": "llama3"}},
        "chatTemplate must be auto, chatml, zephyr, alpaca, plain, none, or the text of a Jinja template",
    ),
    (
        {"data": _TESTED, "evaluation": {"earlyStopping": {}}},
        "evaluation needs data.validation or data.validationFraction",
    ),
    ({"evaluation": {"graders": [{"type": "exact"}]}}, _NEEDS_ROWS),
    (_gated("exact"), _NEEDS_ROWS),
    ({"data": _VALIDATED, "evaluation": {"maxNewTokens": 8}}, "evaluation.maxNewTokens needs graders, or data.test"),
    ({"data": _TESTED, "evaluation": {"gate": [{"metric": "exact"}]}}, "set atLeast, atMost or overBase"),
    (_gated("accuracy") | {"data": _TESTED}, _UNKNOWN_METRIC),
    (_gated("evalLoss") | {"data": _TESTED}, _UNKNOWN_METRIC),
    (_gated("exactMatch") | {"data": _VALIDATED}, _UNKNOWN_METRIC),
    (_gated("evalRewardAccuracy") | {"data": _VALIDATED}, _UNKNOWN_METRIC),
    ({"model": {"cache": "s3://a/b"}}, "cache must be pvc:// or a path"),
    (
        {"model": {"uri": "pvc://a/b", "cache": "pvc://a/c"}},
        "cache applies only to a model on the Hub or in a bucket; any other is read in place",
    ),
    ({"checkpoint": {"resumeFrom": "hf://a/b"}}, "resumeFrom must be s3://, gs://, az://, pvc:// or a path"),
    ({"training": {"warmupRatio": 0.1, "warmupSteps": 0}}, "set at most one of warmupRatio, warmupSteps"),
    ({"checkpoint": {"everySteps": 5, "perEpoch": 2}}, "set at most one of everySeconds, everySteps, perEpoch"),
    *(
        (
            {"output": {"publish": [{"uri": uri}]}},
            "uri must be oci://registry/repository:tag, with the repository in lower case, or hf://owner/name",
        )
        for uri in ("oci://r.test/model", "oci://r.test/Model:1", "oci://me:pw@r.test/a:1", "hf://name", "s3://a/b")
    ),
    (
        {"output": {"publish": [{"uri": "oci://r.test/a:1", "baseImage": "busybox"}]}},
        "baseImage must be registry/repository with a tag or a digest, such as docker.io/library/busybox:1.37",
    ),
    ({"output": {"publish": [{"uri": "hf://a/b", "plainHttp": True}]}}, "baseImage and plainHttp apply only to oci://"),
    ({"output": {"publish": [{"uri": "hf://a/b"}] * 2}}, "each item of publish needs a uri of its own"),
    ({"output": {"publish": [{"uri": "hf://a/b", "from": "merged"}]}}, "to publish from merged, set output.merged"),
    ({"output": {"publish": [{"uri": "hf://a/b", "from": "gguf"}]}}, "to publish from gguf, set output.gguf"),
    (
        {"output": {"publish": [{"uri": "hf://a/b"}]}, "exportPod": {"when": "never"}},
        "output.publish is pushed by the export pod; remove exportPod.when: never",
    ),
    ({"output": {"uri": "hf://me/adapter"}}, "uri must be s3://, gs://, az://, pvc:// or a path"),
    ({"data": {"validation": ["oss://a/b.csv"]}}, f"each of validation must be {_READABLE}"),
    (
        {"data": {"validation": ["s3://a/b.csv"], "validationFraction": 0.1}},
        "set at most one of validation, validationFraction",
    ),
    ({"evaluation": {"keepBest": True}}, "evaluation needs data.validation or data.validationFraction"),
    (
        {"data": {"validationFraction": 0.1}, "evaluation": {"perEpoch": 1, "everySteps": 1}},
        "set at most one of perEpoch, everySteps",
    ),
    ({"lora": {"initFrom": "oss://a/b"}}, f"initFrom must be {_READABLE}"),
    ({"method": "full", "lora": {"rank": 4}}, "method: full has no adapter; remove lora, or use method: lora"),
    (
        {"model": {"quantization": {"bits": 8, "type": "nf4"}}},
        "type, doubleQuant, computeDtype and storageDtype apply only to bits: 4",
    ),
    ({"graphPrefix": {"embeddings": "oss://a/b.npy"}}, f"embeddings must be {_READABLE}"),
    (
        {"graphPrefix": {"embeddings": "/a.npy", "validationEmbeddings": "oss://a/b.npy"}},
        f"validationEmbeddings must be {_READABLE}",
    ),
    (
        {"graphPrefix": {"embeddings": "/a.npy", "validationEmbeddings": "/b.npy"}},
        "graphPrefix.validationEmbeddings needs data.validation",
    ),
    ({"parallel": {"deepspeed": {"stage": 3}}}, "deepspeed needs strategy: deepspeed"),
    ({"parallel": {"nodes": 2, "hybridShard": False}}, "hybridShard needs strategy: fsdp"),
    ({"parallel": {"strategy": "deepspeed", "deepspeed": {"offloadParams": True}}}, "offloadParams needs stage: 3"),
    (
        {"parallel": {"nodes": 3, "processesPerNode": 2, "expertParallel": 4}},
        "expertParallel must divide nodes times processesPerNode; set processesPerNode to a pod's GPUs",
    ),
    (
        {"parallel": {"nodes": 3, "contextParallel": 2}},
        "contextParallel must divide nodes times processesPerNode; set processesPerNode to a pod's GPUs",
    ),
    *(
        ({"objective": {"type": kind, field: 0.25}}, f"{field} is only for type {types}")
        for kind, field, types in (
            ("sft", "beta", "dpo, ipo, simpo, orpo, kto"),
            ("dpo", "gamma", "simpo"),
            ("ipo", "labelSmoothing", "dpo, simpo"),
            ("kto", "sftWeight", "dpo, ipo, simpo, orpo"),
            ("dpo", "desirableWeight", "kto"),
            ("orpo", "undesirableWeight", "kto"),
        )
    ),
    *(
        ({"objective": {"type": kind}, "data": data}, message)
        for kind, columns, message in (
            ("sft", {"rejected": "a"}, "columns.chosen or .rejected needs objective.type dpo, ipo, simpo, orpo, kto"),
            ("dpo", {"label": "a"}, "columns.label needs objective.type kto"),
            ("kto", {"chosen": "a", "label": "b"}, "name either chosen and rejected, or completion and label"),
            (
                "dpo",
                {"completion": "a"},
                "objective.type dpo, ipo, simpo, orpo has no columns.completion; name chosen and rejected",
            ),
            (
                "kto",
                {"text": "a"},
                "objective.type dpo, ipo, simpo, orpo, kto has no columns.text; name the prompt and the answers",
            ),
        )
        for data in ({"columns": columns}, mixed(_SOURCE | {"columns": columns}))
    ),
    *((together(conflict.first.name, conflict.second.name), conflict.rule.message) for conflict in CONFLICTS),
]
