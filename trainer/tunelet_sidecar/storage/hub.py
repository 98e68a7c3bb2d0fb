"""Downloads models and datasets from the Hugging Face Hub.

The Hub is read only and has revisions and its own cache, so it is not a `Store`: a download returns a local folder.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from glob import escape
from pathlib import Path

from huggingface_hub import (
    RepoFile,
    get_cached_repo_tree,
    hf_hub_url,
    list_repo_tree,
    snapshot_download,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from tunelet_api.reasons import JobError, Reason
from tunelet_sidecar.storage import HUB_SCHEME
from tunelet_sidecar.storage.globs import has_wildcard
from tunelet_sidecar.storage.hub_ranges import HubFile
from tunelet_sidecar.storage.remote import RemoteFile


def path_of(uri: str) -> str:
    """Returns what follows the scheme, such as a model's `owner/name`."""
    return uri.removeprefix(HUB_SCHEME).strip("/")


@contextmanager
def _request(repo: str, revision: str, absent: Reason) -> Iterator[None]:
    """Translates huggingface_hub's errors into a `JobError`."""
    uri = HUB_SCHEME + repo
    try:
        yield
    except HFValidationError:
        raise JobError(absent, f"{uri} is not of the form {HUB_SCHEME}owner/name") from None
    except (HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled, httpx.HTTPError) as error:
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            problem = f"does not exist, or needs the token of model.tokenSecret (HTTP {cause.response.status_code})"
            raise JobError(absent, f"{uri} at revision {revision} {problem}") from None
        raise JobError(Reason.HUB_UNAVAILABLE, f"Cannot fetch {uri}: {type(cause or error).__name__}") from None


def files(repo: str, commit: str, absent: Reason) -> dict[str, RemoteFile]:
    """Returns the files at the top of a model's repository at one commit, for ranged reads."""
    with _request(repo, commit, absent):
        entries = [entry for entry in list_repo_tree(repo, revision=commit) if isinstance(entry, RepoFile)]
    found = {}
    for entry in entries:
        uri = f"{HUB_SCHEME}{repo}/{entry.path}"
        file = HubFile(uri, hf_hub_url(repo, entry.path, revision=commit), absent)
        found[entry.path] = RemoteFile(uri, entry.size, entry.blob_id, file.fetch)
    return found


def snapshot(
    repo: str, revision: str, allow: Sequence[str], ignore: Sequence[str], absent: Reason, cache: Path | None = None
) -> Path:
    """Downloads the files of a repository that match the patterns. Returns their folder, whose name is the commit.

    `repo` is `owner/name`, with `datasets/` in front for a dataset. `absent` is the failure reason if it does not
    exist. Without `cache`, the files go to huggingface_hub's default cache.
    """
    with _request(repo, revision, absent):
        folder = snapshot_download(
            repo.removeprefix("datasets/"),
            repo_type="dataset" if repo.startswith("datasets/") else "model",
            revision=revision,
            cache_dir=cache,
            allow_patterns=list(allow),
            ignore_patterns=list(ignore),
        )
    return Path(folder)


def _split(uri: str) -> tuple[str, str, str]:
    """Returns the repository, the revision and the path of `hf://[datasets/]owner/name[@revision]/path`."""
    parts = path_of(uri).split("/")
    repo_parts = 3 if parts[0] == "datasets" else 2
    repo, _, revision = "/".join(parts[:repo_parts]).partition("@")
    return repo, revision or "main", "/".join(parts[repo_parts:])


def data_path(uri: str, suffixes: Sequence[str], absent: Reason, commits: dict[str, str]) -> Path:
    """Downloads `hf://[datasets/]owner/name[@revision]/path`, and returns its local path. The path may be a glob.

    Of a folder, only the files with one of `suffixes` are downloaded. `commits` pins each `repo@revision` to a commit;
    one that is not in it yet is added.
    """
    repo, revision, path = _split(uri)
    patterns = [escape(path), *(f"{escape(path)}/*{suffix}".lstrip("/") for suffix in suffixes)]
    if has_wildcard(path):
        glob = path.replace("**/", "*")  # The Hub's `*` matches slashes too, so this may download more than it must.
        patterns += [f"{glob}/*{suffix}" for suffix in suffixes]
        if glob.endswith("*"):
            patterns += [glob + suffix for suffix in suffixes]
        else:
            patterns.append(glob)
    name = f"{repo}@{revision}"
    folder = snapshot(repo, commits.get(name) or revision, patterns, (), absent)
    commits[name] = folder.name
    return folder / path


def file_names(uri: str, commits: Mapping[str, str]) -> list[str]:
    """Lists all files below a folder that `data_path` has fetched, also those that it left out. It sends no request."""
    repo, revision, path = _split(uri)
    try:
        files = get_cached_repo_tree(
            repo.removeprefix("datasets/"),
            repo_type="dataset" if repo.startswith("datasets/") else "model",
            revision=commits[f"{repo}@{revision}"],
        )
    except CachedRepoTreeNotFoundError:  # The Hub is out of reach, and an older library has filled the cache.
        return []
    prefix = f"{path}/" if path else ""
    return [file.path.removeprefix(prefix) for file in files if file.path.startswith(prefix)]
