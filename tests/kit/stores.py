"""A new output on each kind of store."""

from tests.kit import azurite, servers
from tests.kit.manifests import spec_of
from tunelet_sidecar.storage import open_store

S3_SERVERS = ["minio", "seaweedfs", "ceph"]
OBJECT_STORES = [*S3_SERVERS, "azure", "gcs"]
"""The names of their fixtures."""


def store_at(sections, suffix=""):
    spec = spec_of(**sections)
    return open_store(spec.output.uri + suffix, spec.storage)


def new_output(request, kind):
    """Returns the `output` and `storage` sections of a job manifest, for a new bucket or directory."""
    if kind == "directory":
        return {"output": {"uri": str(request.getfixturevalue("tmp_path") / "run1")}}
    server = request.getfixturevalue(kind)
    if kind == "gcs":
        return {"output": {"uri": f"gs://{server.new_bucket()}/run1"}, "storage": {"endpoint": server.endpoint}}
    bucket = f"az://{azurite.new_container(server)}" if kind == "azure" else f"s3://{servers.new_bucket(server)}"
    return {"output": {"uri": f"{bucket}/run1"}, "storage": {"endpoint": server}}
