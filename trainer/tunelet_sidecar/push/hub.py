"""Pushes a stored folder to a model repository on the Hugging Face Hub, as one commit on its main branch."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
    httpx,
)

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Publish
from tunelet_api.stored import MANIFEST, Manifest
from tunelet_sidecar.output.folders import Guard
from tunelet_sidecar.push.errors import reason_for
from tunelet_sidecar.push.folder import StoredFolder
from tunelet_sidecar.storage.hub import path_of

_QUERY = re.compile(r"\?\S+")
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d+)")  # hf_xet names it only in its message.


def _drop_queries(record: logging.LogRecord) -> bool:
    """Keeps signed URLs out of the log, where huggingface_hub names each request that it retries."""
    record.msg = _QUERY.sub("", record.getMessage())
    record.args = ()
    return True


def _files_of(manifest: bytes | None) -> set[str]:
    """Returns the files that an earlier push has listed in the repository's manifest.json."""
    try:
        return set(Manifest.model_validate_json(manifest or b"").files)
    except ValueError:
        return set()


class HubTarget:
    """An `hf://` item of `output.publish`. `secret` holds its token; without one, the user's own is read."""

    def __init__(self, publish: Publish, secret: Path | None) -> None:
        self._uri = publish.uri
        self._repo = path_of(publish.uri)
        token = secret.read_text(encoding="ascii", errors="replace").strip() if secret else get_token()
        if not token or not re.fullmatch("[!-~]+", token):
            raise JobError(Reason.PUBLISH_DENIED, f"There is no Hugging Face token for {self._uri}")
        self._token = token
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token=token)
        for handler in (*logging.getLogger("huggingface_hub").handlers, *logging.root.handlers):
            handler.addFilter(_drop_queries)

    def check(self) -> list[str]:
        """Creates the repository if need be, and raises `JobError` unless the token may write. Returns notices."""
        with self._requesting():
            self._api.create_repo(self._repo, private=True, exist_ok=True)
            self._api.auth_check(self._repo, write=True)
            is_private = self._api.model_info(self._repo).private
        return [] if is_private else [f"{self._uri} exists and is public, so anyone will be able to read the result"]

    def push(self, folder: StoredFolder, guard: Guard) -> str:
        """Commits the folder's files, unless the repository has them, and returns the commit.

        Of the repository's other files, it deletes only those of an earlier push, which a loader might prefer.
        """
        with self._requesting():
            info = self._api.model_info(self._repo)
            present = {file.rfilename for file in info.siblings or ()}
            earlier = self._read(MANIFEST, info.sha) if MANIFEST in present else None
            if earlier == folder.manifest_bytes and present >= folder.files.keys():
                return str(info.sha)
            obsolete = (_files_of(earlier) & present) - folder.files.keys()
            deletions = [CommitOperationDelete(name) for name in sorted(obsolete)]
            additions = [CommitOperationAdd(name, cast(BinaryIO, folder.open(name))) for name in folder.files]
            self._api.preupload_lfs_files(self._repo, additions, free_memory=False)
            guard()
            message = f"Add the model of step {folder.step}, trained with Tunelet"
            return self._api.create_commit(self._repo, [*deletions, *additions], commit_message=message).oid

    def _read(self, name: str, commit: str | None) -> bytes:
        url = f"{self._api.endpoint}/{self._repo}/resolve/{commit}/{name}"
        response = get_session().get(url, headers=build_hf_headers(token=self._token), follow_redirects=True)
        hf_raise_for_status(response)
        return response.content

    @contextmanager
    def _requesting(self) -> Iterator[None]:
        """Translates huggingface_hub's errors into a `JobError`. It wraps those of an upload in others."""
        try:
            yield
        except (HfHubHTTPError, OfflineModeIsEnabled, OSError, RuntimeError, ValueError, httpx.HTTPError) as error:
            cause = error.__cause__ if isinstance(error, RuntimeError | ValueError) and error.__cause__ else error
            if isinstance(cause, JobError):
                raise cause from None
            if isinstance(cause, HfHubHTTPError):
                status = cause.response.status_code
                detail = self._redacted(cause.server_message or cause.response.reason_phrase)
                raise JobError(reason_for(status), f"{self._uri} answered HTTP {status}: {detail}") from None
            reason = Reason.PUBLISH_REFUSED if isinstance(cause, ValueError) else Reason.PUBLISH_UNAVAILABLE
            xet_status = _XET_STATUS.search(str(cause))
            if xet_status:
                reason = reason_for(int(xet_status[1]))
            detail = self._redacted(f"{type(cause).__name__}: {cause}")
            raise JobError(reason, f"Cannot push to {self._uri}: {detail}") from None

    def _redacted(self, text: str) -> str:
        return _QUERY.sub("", text.replace(self._token, "***"))
