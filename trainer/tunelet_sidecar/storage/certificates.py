"""Reads `storage.caBundle`."""

import ssl
import tempfile
from functools import cache
from pathlib import Path
from typing import IO

from tunelet_api.reasons import JobError, Reason


@cache
def ca_file(bundle: str) -> IO[str]:
    """Returns the certificates as a file, since boto3 takes only a path. The file lives as long as this cache."""
    file = tempfile.NamedTemporaryFile("w", suffix=".pem", encoding="utf-8")  # noqa: SIM115
    try:
        file.write(bundle if "-----BEGIN" in bundle else Path(bundle).expanduser().read_text(encoding="utf-8-sig"))
        file.flush()
        ssl.create_default_context(cafile=file.name)
    except (OSError, ValueError):
        problem = "is neither the PEM text of certificates (not in base64) nor the path of such a file"
        raise JobError(Reason.INVALID_SPEC, f"storage.caBundle {problem}") from None
    return file
