"""Decides which files of a folder are data, and words the notices about the others."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from pathlib import PurePosixPath

from tunelet_api.reasons import JobError, Reason
from tunelet_data.readers.copies import have_same_rows
from tunelet_data.readers.files import EXTENSIONS, SUFFIXES, WORKBOOK_EXTENSIONS, DataFile, split_name
from tunelet_data.readers.values import listed
from tunelet_sidecar.storage.globs import Glob

_HIDDEN = (".", "_", "~$")
_DOCUMENTATION = ("readme", "license", "licence")
_DATASET_INFO = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_FIRST_RELEASE_EXTENSIONS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")


class Remark(Enum):
    """What a notice says about some files."""

    UNKNOWN_TYPE = "Skipped files whose type is not one of data"
    UNREADABLE = "Skipped links to folders, and what cannot be opened; list them in the job to read them"
    HIDDEN = "Skipped hidden files, whose path has a name that begins with . or _"
    BESIDE_DATA = "Skipped workbooks and Arrow files beside other data; list them in the job to read them"
    NOT_IN_STATE = "Skipped Arrow files that their dataset's state.json does not list"
    EMPTY = "Skipped empty files"
    NAMED_AS_COPY = "Skipped files that by their names are compressed copies of others"
    SAME_ROWS = "Skipped files that have the same rows as another of their name"
    OTHER_ROWS = "These files have the same name but not the same rows, so all are read"


class Remarks:
    """The files that the user should hear about. There is one notice for each kind of remark, however many files."""

    def __init__(self) -> None:
        self.names: dict[Remark, dict[str, None]] = defaultdict(dict)

    def add(self, remark: Remark, names: Iterable[str]) -> None:
        for name in names:
            self.names[remark][name] = None

    def merge(self, other: "Remarks", folder: str) -> None:
        """Adds the remarks about the files in a folder, whose name is put before theirs."""
        for remark, names in other.names.items():
            self.add(remark, (f"{folder}/{name}" for name in names))

    def notices(self) -> list[str]:
        return [f"{remark.value}: {listed(sorted(self.names[remark]), 6)}" for remark in Remark if self.names[remark]]


def select_data(
    sizes: Mapping[str, int], glob: Glob, read: Callable[[str], bytes], uri: str, remarks: Remarks
) -> list[str]:
    """Returns the data files among those of the folder `uri`, sorted. `read` returns a file's content."""

    def skip(remark: Remark, skipped: set[str]) -> None:
        remarks.add(remark, skipped)
        names.difference_update(skipped)

    names = {name for name in sizes if not _is_bookkeeping(name, glob)}
    skip(Remark.UNKNOWN_TYPE, {name for name in names if not name.lower().endswith(SUFFIXES)})
    skip(Remark.HIDDEN, {name for name in names if is_hidden(name, glob)})

    _refuse_several_splits(sizes, uri)
    shards = set()
    for state in [name for name in names if _is_dataset_state(name, sizes)]:
        names.remove(state)
        folder = PurePosixPath(state).parent
        own = _saved_shards(state, read, sizes, uri)
        shards |= own
        arrow_files = {name for name in names if name.endswith(".arrow") and PurePosixPath(name).parent == folder}
        skip(Remark.NOT_IN_STATE, arrow_files - own)

    empty = {name for name in names if sizes[name] == 0}
    if empty != names:
        skip(Remark.EMPTY, empty)
    # Beside other data, these are mostly what it was made from, notes about it, or a cache.
    secondary = {name for name in names - shards if split_name(name)[1] in (".arrow", *WORKBOOK_EXTENSIONS)}
    if secondary != names and not glob.parts:
        skip(Remark.BESIDE_DATA, secondary)
    skip(Remark.NAMED_AS_COPY, _compressed_copies(names))
    return sorted(names)


def select_as_first_release(names: Iterable[str]) -> list[str]:
    """Returns the files of a folder that release 0.1.0 read. A run that it began goes on with those."""
    suffixes = (*_FIRST_RELEASE_EXTENSIONS, *(f"{extension}.gz" for extension in _FIRST_RELEASE_EXTENSIONS))
    visible = (name for name in names if not any(part.startswith((".", "_")) for part in name.split("/")))
    data_names = {name for name in visible if name.lower().endswith(suffixes)}
    return sorted(data_names - _compressed_copies(data_names))


def without_copies(files: Mapping[str, DataFile], remarks: Remarks) -> list[str]:
    """Returns the names of the files, without those that have both the stem and the rows of another."""
    by_stem = defaultdict(list)
    for name in sorted(files, key=lambda name: EXTENSIONS.index(split_name(name)[1])):
        by_stem[split_name(name)[0]].append(name)
    copies = set()
    for namesakes in by_stem.values():
        kept: list[str] = []
        for name in namesakes:
            if any(have_same_rows(files[other], files[name]) for other in kept):
                copies.add(name)
            else:
                kept.append(name)
        if len(kept) > 1:
            remarks.add(Remark.OTHER_ROWS, kept)
    remarks.add(Remark.SAME_ROWS, copies)
    return [name for name in files if name not in copies]


def is_hidden(name: str, glob: Glob) -> bool:
    """Returns whether a path has a name that other tools use for their own files, and the glob asks for none such."""
    if any(part.startswith(_HIDDEN) for part in glob.parts):
        return False
    return any(part.startswith(_HIDDEN) for part in name.split("/"))


def _is_bookkeeping(name: str, glob: Glob) -> bool:
    """Returns whether a file is known to hold no rows: `_SUCCESS`, `._train.csv`, `README.md`, `dataset_info.json`."""
    file_name = name.rpartition("/")[2].lower()
    if file_name in _DATASET_INFO or file_name.startswith(("._", "~$")):
        return True
    if name.startswith(".."):  # A ConfigMap's volume has its files there, and links to them beside it.
        return True
    if file_name.endswith(SUFFIXES):
        return False
    return is_hidden(name, glob) or file_name.startswith(_DOCUMENTATION)


def _compressed_copies(names: Collection[str]) -> set[str]:
    """Returns the compressed and Parquet files that have the stem of a plain text file."""
    compressed = set()
    plain_stems = set()
    for name in names:
        stem, extension, compression = split_name(name)
        if compression or extension == ".parquet":
            compressed.add(name)
        elif extension in _FIRST_RELEASE_EXTENSIONS:
            plain_stems.add(stem)
    return {name for name in compressed if split_name(name)[0] in plain_stems}


def _is_dataset_state(name: str, names: Collection[str]) -> bool:
    """Returns whether this is the file in which `save_to_disk` lists a dataset's shards."""
    path = PurePosixPath(name)
    return path.name == "state.json" and str(path.with_name("dataset_info.json")) in names


def _saved_shards(state: str, read: Callable[[str], bytes], names: Collection[str], uri: str) -> set[str]:
    """Returns a saved dataset's shards. Caches of `map`, and shards of an earlier save, may lie among them."""
    folder = PurePosixPath(state).parent
    try:
        shards = {str(folder / item["filename"]) for item in json.loads(read(state))["_data_files"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise JobError(Reason.DATA_INVALID, f"{uri}/{state} does not list the files of a saved dataset") from None
    missing = sorted(shard for shard in shards if shard not in names)
    if missing:
        raise JobError(Reason.DATA_NOT_FOUND, f"{uri} lacks {listed(missing, 3)}, which {state} lists")
    return shards


def _refuse_several_splits(names: Collection[str], uri: str) -> None:
    """Refuses a saved `DatasetDict` of several splits, of which a job hardly means all."""
    states = [PurePosixPath(name) for name in names if _is_dataset_state(name, names)]
    splits = defaultdict(list)
    for state in states:
        parent = state.parent.parent
        if state.parent.name and str(parent / "dataset_dict.json") in names:
            splits[parent].append(state.parent.name)
    for parent, split_names in splits.items():
        if len(split_names) > 1:
            example = parent / ("train" if "train" in split_names else min(split_names))
            problem = f"holds the splits {listed(sorted(split_names))}; name the folder of one, such as {uri}/{example}"
            raise JobError(Reason.DATA_INVALID, f"{uri} {problem}")
