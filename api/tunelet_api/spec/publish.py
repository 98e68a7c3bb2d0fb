"""`spec.output.publish`: the registries and Hub repositories that the result is pushed to."""

import re
from typing import Literal

from pydantic import Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import Name

OCI_SCHEME = "oci://"

# The grammar of the OCI distribution specification. CEL uses these patterns too.
_HOST = "[a-zA-Z0-9][a-zA-Z0-9.-]*(:[0-9]{1,5})?"
_REPOSITORY = "(/[a-z0-9]+(([.]|__?|-+)[a-z0-9]+)*)+"
_TAG = ":[a-zA-Z0-9_][a-zA-Z0-9._-]*"
_HUB_NAME = "[a-zA-Z0-9_]+([.-][a-zA-Z0-9_]+)*"
_URI = f"^({OCI_SCHEME}{_HOST}{_REPOSITORY}{_TAG}|hf://{_HUB_NAME}/{_HUB_NAME})$"
_IMAGE = f"^{_HOST}{_REPOSITORY}({_TAG}|({_TAG})?@sha256:[0-9a-f]+)$"


class Publish(Section):
    """One place that a folder of the output is pushed to."""

    uri: Name
    """`oci://registry/repository:tag`, or `hf://owner/name`. A new repository on the Hub is private."""
    folder: Literal["final", "merged", "gguf"] = Field("final", alias="from")
    """The folder to push."""
    secret_name: Name | None = None
    """Secret with the key `.dockerconfigjson` or, for the Hub, `HF_TOKEN`. The trainer container never sees it.
    `tunelet run` uses your own login instead."""
    base_image: Name | None = None
    """An image to put the model on, such as `docker.io/library/busybox:1.37`. KServe's modelcar needs its shell.
    Default: none, which is enough for an image volume."""
    plain_http: bool | None = None
    """Reach the registry of `uri` without TLS. Default: false."""

    # Rules instead of patterns on the fields, whose errors from the API server would quote the value.
    rules = (
        Rule(
            f"self.uri.matches('{_URI}')",
            lambda publish: re.fullmatch(_URI, publish.uri),
            "uri must be oci://registry/repository:tag, with the repository in lower case, or hf://owner/name, and "
            "hold no credentials",
        ),
        Rule(
            f"!has(self.baseImage) || self.baseImage.matches('{_IMAGE}')",
            lambda publish: publish.base_image is None or re.fullmatch(_IMAGE, publish.base_image),
            "baseImage must be registry/repository with a tag or a digest, such as docker.io/library/busybox:1.37",
        ),
        Rule(
            f"self.uri.startsWith('{OCI_SCHEME}') || !(has(self.baseImage) || has(self.plainHttp))",
            lambda publish: publish.is_oci or (publish.base_image is None and publish.plain_http is None),
            "baseImage and plainHttp apply only to oci://",
        ),
    )

    @property
    def is_oci(self) -> bool:
        """Whether it names an OCI registry, as opposed to the Hub."""
        return self.uri.startswith(OCI_SCHEME)

    @property
    def secret_key(self) -> str:
        """The key of the Secret that holds the credentials."""
        return ".dockerconfigjson" if self.is_oci else "HF_TOKEN"
