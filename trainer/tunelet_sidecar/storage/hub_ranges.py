"""Ranged reads of a file on the Hugging Face Hub."""

from huggingface_hub import get_session
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, httpx  # type: ignore[attr-defined]

from tunelet_api.reasons import JobError, Reason

_TIMEOUT_SECONDS = 30


class HubFile:
    """A file at one commit, which never changes.

    The Hub redirects a large file to a signed URL of its CDN. That URL is reused until it expires, because the Hub
    limits the rate of its own requests, and a 140 GB model has 17,000 parts.
    """

    def __init__(self, uri: str, url: str, absent: Reason) -> None:
        self._uri = uri
        self._url = url
        self._absent = absent
        self._signed_url: str | None = None

    def _get(self, url: str, headers: dict[str, str], start: int, length: int) -> "httpx.Response":
        headers = headers | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        try:  # httpx drops the token when a redirect leaves the host.
            return get_session().get(url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS)
        except (httpx.HTTPError, OfflineModeIsEnabled) as error:
            raise JobError(Reason.HUB_UNAVAILABLE, f"Cannot fetch {self._uri}: {type(error).__name__}") from None

    def _respond(self, start: int, length: int) -> "httpx.Response":
        signed_url = self._signed_url
        if signed_url:
            response = self._get(signed_url, {}, start, length)
            if response.status_code not in (401, 403, 404):
                return response
        response = self._get(self._url, build_hf_headers(), start, length)
        has_left_the_hub = response.url.netloc != httpx.URL(self._url).netloc
        self._signed_url = str(response.url) if has_left_the_hub else None
        return response

    def fetch(self, start: int, length: int) -> bytes:
        """Implements `RemoteFile.fetch`."""
        response = self._respond(start, length)
        status = response.status_code
        if status in (401, 403, 404):
            problem = f"does not exist, or needs the token of model.tokenSecret (HTTP {status})"
            raise JobError(self._absent, f"{self._uri} {problem}")
        offset = 0 if status == 206 else start  # HTTP lets a server ignore the range, and send it all.
        content = response.content[offset : offset + length]
        if not response.is_success or len(content) != length:
            raise JobError(Reason.HUB_UNAVAILABLE, f"Cannot fetch {self._uri}: HTTP {status}, {len(content)} bytes")
        return content
