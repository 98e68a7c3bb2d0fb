"""URIs with the secret `hunter2` in them, for `tunelet validate` and for the API server."""

WITH_CREDENTIALS = [
    "s3:/KEY:hunter2@bucket/a.csv",
    "s3://KEY:hunter2@bucket/a.csv",
    "s3://KEY:a/hunter2+b@bucket/a.csv",  # An AWS secret key may hold slashes.
    "s3://KEY:a/b:hunter2@bucket/a.csv",
    "s3://bucket/a.csv?X-Amz-Credential=KEY&X-Amz-Signature=hunter2",
    "s3://bucket/a.csv?aws_secret_access_key=hunter2",
    "hf://hunter2@datasets/owner/name/a.csv",
    "hf://datasets/owner/name/a.csv?token=hunter2",
    "pvc://me:hunter2@claim/a.csv",
    "https://me:hunter2@host/a.csv",
]
WITHOUT_CREDENTIALS = [
    "s3://bucket/lang=en&max_tokens=4096/a.jsonl",
    "s3://bucket/me@example.com/12:00@home.csv",
    "s3://bucket/tokens=10/why?.csv",
    "s3://arn:aws:s3:us-west-2:123456789012:accesspoint:data/me@example.com.csv",
    "hf://datasets/owner/name@v2/a.csv",
    "/home/me:1@example.com/a.csv",
]

_URI = WITH_CREDENTIALS[0]
_TABLE = {"embeddings": "/table.npy"}
IN_EVERY_FIELD = {
    "model.uri": {"model": {"uri": _URI}},
    "model.cache": {"model": {"cache": "pvc://me:hunter2@claim/cache"}},
    "lora.initFrom": {"lora": {"initFrom": _URI}},
    "graphPrefix.embeddings": {"graphPrefix": {"embeddings": _URI}},
    "graphPrefix.validationEmbeddings": {"graphPrefix": _TABLE | {"validationEmbeddings": _URI}},
    "graphPrefix.initFrom": {"graphPrefix": _TABLE | {"initFrom": _URI}},
    "data.train": {"data": {"train": [_URI]}},
    "data.sources.uri": {"data": {"train": [], "sources": [{"uri": "/a.csv"}, {"uri": _URI}]}},
    "data.validation": {"data": {"validation": [_URI]}},
    "data.test": {"data": {"test": [_URI]}},
    "checkpoint.resumeFrom": {"checkpoint": {"resumeFrom": _URI}},
    "output.uri": {"output": {"uri": _URI}},
}
