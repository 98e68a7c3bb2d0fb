"""Pushes a stored folder to an OCI registry, as an image with the files under `/models`.

It is an image and no bare artifact, since containerd mounts only images. The tag names an index with a manifest for
each architecture, or a node of another one would refuse it; the manifests share the model's layers.
"""

import hashlib
import json
import ssl
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Publish, Storage
from tunelet_api.spec.publish import OCI_SCHEME
from tunelet_sidecar.output.folders import Guard
from tunelet_sidecar.push import layers
from tunelet_sidecar.push.docker_config import find_login, own_config
from tunelet_sidecar.push.folder import StoredFolder
from tunelet_sidecar.push.registry import INDEX, MANIFEST, Reference, Repository, digest_of
from tunelet_sidecar.storage.certificates import ca_file

Json = dict[str, Any]

_ARCHITECTURES = ("amd64", "arm64")
_CONFIG = "application/vnd.oci.image.config.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar"
_DOCKER_LAYER = "application/vnd.docker.image.rootfs.diff.tar.gzip"


class _Base(NamedTuple):
    """The base image for one architecture."""

    config: Json
    layers: list[Json]


def _encode(document: Json) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def _descriptor(media_type: str, content: bytes) -> Json:
    return {"mediaType": media_type, "digest": digest_of([content]), "size": len(content)}


def _platform(config: Json) -> Json:
    return {key: config[key] for key in ("architecture", "os", "variant") if key in config}


def _is_wanted(platform: Json) -> bool:
    return platform.get("os") == "linux" and platform.get("architecture") in _ARCHITECTURES


def _empty_base(architecture: str) -> _Base:
    rootfs = {"type": "layers", "diff_ids": []}
    return _Base({"architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs}, [])


class ImageTarget:
    """An `oci://` item of `output.publish`. `secret` is its Docker config; without one, the user's own is read."""

    def __init__(self, publish: Publish, secret: Path | None, storage: Storage) -> None:
        self._publish = publish
        self._config_file = secret or own_config()
        self._tls = ssl.create_default_context()
        if storage.ca_bundle:
            self._tls.load_verify_locations(ca_file(storage.ca_bundle).name)
        self._reference = Reference.parse(publish.uri.removeprefix(OCI_SCHEME))
        self._repository = self._open(self._reference, "pull,push")
        self._base_repository = self._repository
        if publish.base_image:
            self._base_repository = self._open(Reference.parse(publish.base_image), "pull")

    def check(self) -> list[str]:
        """Raises `JobError` unless the repository takes a push and the base image can be read. Returns notices."""
        self._repository.check_push()
        self._bases()
        return []

    def push(self, folder: StoredFolder, guard: Guard) -> str:
        """Pushes the image, unless the tag names it already, and returns its digest."""
        annotations = {"dev.tunelet.folder.digest": folder.digest, "dev.tunelet.step": str(folder.step)}
        if self._publish.base_image:
            annotations["org.opencontainers.image.base.name"] = self._publish.base_image
        tagged = self._repository.manifest(self._reference.version)
        with suppress(LookupError, TypeError, ValueError):
            if tagged and json.loads(tagged)["annotations"] == annotations:
                return digest_of([tagged])

        bases = self._bases()
        model_layers = [self._push_layer(folder, names) for names in layers.group_files(folder)]
        manifests = [self._push_manifest(base, model_layers) for base in bases]
        index = _encode({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests, "annotations": annotations})
        guard()
        self._repository.put_manifest(self._reference.version, INDEX, index)
        return digest_of([index])

    def _open(self, reference: Reference, actions: str) -> Repository:
        plain_http = bool(self._publish.plain_http) and reference.host == self._reference.host
        return Repository(reference, find_login(self._config_file, reference.host), actions, plain_http, self._tls)

    def _bases(self) -> list[_Base]:
        """Returns the base image for each architecture that it has."""
        image = self._publish.base_image
        if image is None:
            return [_empty_base(architecture) for architecture in _ARCHITECTURES]
        try:
            top = self._base_manifest(Reference.parse(image).version)
            manifests = [top]
            if "manifests" in top:
                wanted = [entry for entry in top["manifests"] if _is_wanted(entry.get("platform", {}))]
                manifests = [self._base_manifest(entry["digest"]) for entry in wanted]
            bases = [self._base_of(manifest) for manifest in manifests]
            bases = [base for base in bases if _is_wanted(base.config)]
        except (AttributeError, LookupError, TypeError, ValueError):
            bases = []
        if not bases:
            architectures = " or ".join(_ARCHITECTURES)
            raise JobError(Reason.PUBLISH_REFUSED, f"The base image {image} is not a Linux image for {architectures}")
        return bases

    def _base_manifest(self, version: str) -> Json:
        content = self._base_repository.manifest(version)
        if content is None:
            raise JobError(Reason.PUBLISH_REFUSED, f"The base image {self._publish.base_image} does not exist")
        manifest: Json = json.loads(content)
        return manifest

    def _base_of(self, manifest: Json) -> _Base:
        config = json.loads(b"".join(self._base_repository.blob(manifest["config"]["digest"])))
        base_layers = []
        for layer in manifest["layers"]:
            media_type = f"{_LAYER}+gzip" if layer["mediaType"] == _DOCKER_LAYER else layer["mediaType"]
            base_layers.append({"mediaType": media_type, "digest": layer["digest"], "size": layer["size"]})
        return _Base(config, base_layers)

    def _push_layer(self, folder: StoredFolder, names: list[str]) -> Json:
        """Reads the files once for the layer's digest, and again only if the registry lacks that layer."""
        checksum = hashlib.sha256()
        size = 0
        for part in layers.archive(folder, names):
            checksum.update(part)
            size += len(part)
        digest = f"sha256:{checksum.hexdigest()}"
        self._repository.put_blob(digest, size, partial(layers.archive, folder, names))
        return {"mediaType": _LAYER, "digest": digest, "size": size}

    def _push_manifest(self, base: _Base, model_layers: list[Json]) -> Json:
        """Pushes the image for one architecture, and returns its entry in the index."""
        repository = self._repository
        for layer in base.layers:
            repository.put_blob(layer["digest"], layer["size"], partial(self._base_repository.blob, layer["digest"]))
        # An uncompressed layer's digest is its diff ID. The base's history would no longer match the layers.
        diff_ids = [*base.config["rootfs"]["diff_ids"], *(layer["digest"] for layer in model_layers)]
        settings = {key: value for key, value in base.config.items() if key != "history"}
        config = _encode(settings | {"rootfs": {"type": "layers", "diff_ids": diff_ids}})
        repository.put_blob(digest_of([config]), len(config), lambda: [config])

        parts = {"config": _descriptor(_CONFIG, config), "layers": [*base.layers, *model_layers]}
        manifest = _encode({"schemaVersion": 2, "mediaType": MANIFEST, **parts})
        repository.put_manifest(digest_of([manifest]), MANIFEST, manifest)
        return _descriptor(MANIFEST, manifest) | {"platform": _platform(base.config)}
