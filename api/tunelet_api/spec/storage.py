"""`spec.storage`: how the object store is reached."""

import re
from typing import Annotated, Literal

from pydantic import Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import Name, Uri

_ENDPOINT = r"https?://[^@?\s]+"


class Storage(Section):
    """The endpoint and the credentials of the object store."""

    endpoint: Uri | None = None
    """URL of the object store, such as an S3-compatible one, without credentials. Default: the cloud's own."""
    region: Name | None = None
    """Region of the S3 buckets."""
    secret_name: Name | None = None
    """Secret with the credentials, as variables: `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`,
    `GOOGLE_SERVICE_ACCOUNT_KEY`, or `AZURE_STORAGE_ACCOUNT_KEY`. The trainer container never sees it. Without it, and
    with `tunelet run`, they come from the environment or from workload identity."""
    azure_account: Annotated[str, Field(pattern="^[a-z0-9]{3,24}$", max_length=24)] | None = None
    """The storage account that holds the containers of `az://` URIs. Default: `AZURE_STORAGE_ACCOUNT_NAME`."""
    path_style: bool | None = None
    """Put an S3 bucket in the URL's path instead of its host name. Default: true when `endpoint` is set."""
    ca_bundle: Annotated[str, Field(min_length=1, max_length=65536)] | None = None
    """The certificates of a private CA with which to verify the object store, instead of the public ones: PEM text, or
    the path of a PEM file."""
    server_side_encryption: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None = None
    """The encryption header to send with each write to `s3://`, for a bucket whose policy requires one."""
    kms_key_id: Annotated[str, Field(min_length=1, max_length=2048)] | None = None
    """The ID or ARN of the KMS key for `serverSideEncryption`. Default: the bucket's."""

    # A rule instead of a pattern on the field, whose error from the API server would quote the value.
    rules = (
        Rule(
            f"!has(self.endpoint) || self.endpoint.matches(r'^{_ENDPOINT}$')",
            lambda storage: storage.endpoint is None or re.fullmatch(_ENDPOINT, storage.endpoint),
            "endpoint must be an http:// or https:// URL, without credentials or a query",
        ),
        Rule(
            "!has(self.kmsKeyId) || (has(self.serverSideEncryption) && self.serverSideEncryption != 'AES256')",
            lambda storage: storage.kms_key_id is None or storage.server_side_encryption not in (None, "AES256"),
            "kmsKeyId needs serverSideEncryption: aws:kms",
        ),
    )
