"""`spec.output`: where a job's results go."""

from pydantic import Field

from tunelet_api.schema import Section
from tunelet_api.spec.values import STORES, Uri, readable


class Output(Section):
    """Where the results are written, and in which forms."""

    uri: Uri = Field(default_factory=str, exclude_if=lambda uri: not uri)  # Empty until a default fills it in.
    """Where checkpoints, exports and `final/` go: `s3://bucket/prefix` (or `gs://`, `az://`), `pvc://claim/path` or,
    with `tunelet run`, a directory. Default, on a cluster: a new folder under the chart's
    `jobDefaults.outputPrefix`."""
    merged: bool = False
    """Also write `merged/`: the base model with the adapter merged in, which any server loads."""
    overwrite: bool = False
    """Delete the checkpoints and results that a job with other settings or other data left there. This job's
    checkpoints are always resumed."""

    rules = (readable("uri", STORES),)
