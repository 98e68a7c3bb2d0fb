"""Collects the notices about rows, and keeps the number of different ones bounded however many rows there are."""

from collections.abc import Iterable, Mapping
from typing import Any

from tunelet_data.readers.values import FileNotice, data_error, has_value, listed

_MAX_NOTICES_OF_NAMES = 4
_MAX_OTHER_NOTICES = 32


class RowNotices:
    """What a format has to say about one row. `resumes` is that of `read_conversations`."""

    def __init__(self, resumes: bool = False) -> None:
        self._resumes = resumes
        self.messages: dict[str, None] = {}
        self.unused_keys: dict[str, None] = {}
        """The keys of messages, content parts and tool calls that have a value which is not used."""
        self.has_masked_turn = False
        """Whether a flag excludes an assistant's turn from the loss."""

    def add(self, message: str) -> None:
        """Adds a notice, which must not name the row."""
        self.messages[message] = None

    def refuse_new_run(self, location: str, problem: str) -> None:
        """Raises for a row that can be trained on only otherwise than it was meant, unless a run has begun with it."""
        if not self._resumes:
            raise data_error(location, problem)
        self.add(f"A new job would refuse a row of this run: {problem}")

    def add_unused_keys(self, rest: Mapping[str, Any]) -> None:
        """Records the keys with a value in what is left of an object once it has been read."""
        for key, value in rest.items():
            if has_value(value):
                self.unused_keys[key] = None


class _UnusedNames:
    """Names each unused column or key in one notice, together with those that first came up in the same row."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._notice_by_name: dict[str | int, str] = {}
        self._count = 0

    def notices(self, names: Iterable[str | int]) -> list[str]:
        names = list(names)
        new = [name for name in names if name not in self._notice_by_name]
        if new and self._count < _MAX_NOTICES_OF_NAMES:
            self._count += 1
            self._notice_by_name |= dict.fromkeys(new, f"{self._subject} that are not used: {listed(new)}")
        overflow = f"{self._subject} that are not used: more than these notices name"
        return [self._notice_by_name.get(name, overflow) for name in names]


class BoundedNotices:
    """Words the notices of one row after another.

    Every row carries all that apply to it, so that none is lost with a row that is skipped later.
    """

    def __init__(self) -> None:
        self._columns = _UnusedNames("Columns")
        self._keys = _UnusedNames("Keys of messages")
        self._others: set[str] = set()
        self._first_locations: dict[str, str] = {}

    def of_file(self, notice: FileNotice) -> str:
        """Returns a reader's notice, with the place where it first came up."""
        location = self._first_locations.setdefault(notice.message, notice.location)
        return f"{notice.message}; first in {location}"

    def notices(self, others: Iterable[str], of_row: RowNotices, columns: Iterable[str | int]) -> tuple[str, ...]:
        """Returns a row's notices: `others`, those of its format, and those about its unused `columns` and keys."""
        notices = [self._admit(notice) for notice in (*others, *of_row.messages)]
        notices += self._columns.notices(columns)
        notices += self._keys.notices(of_row.unused_keys)
        return tuple(dict.fromkeys(notices))

    def _admit(self, notice: str) -> str:
        if len(self._others) < _MAX_OTHER_NOTICES:
            self._others.add(notice)
        return notice if notice in self._others else "There are more notices about the data than are shown"
