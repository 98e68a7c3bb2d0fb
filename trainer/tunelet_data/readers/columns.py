"""What a reader is told about the columns that its caller wants."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class WantedColumns:
    """Names are `column_key`s."""

    header: bool = True
    """If False, a table has no header, and its columns are keyed by their number."""
    used: Collection[str | int] | None = None
    """The columns whose values may be looked at, or None for all. The others need not be loaded."""
    main: Collection[str | int] = ()
    """The columns of which a header has at least one, and by which it is found below a title."""

    def is_used(self, key: str | int) -> bool:
        """Returns whether the values of a column may be looked at."""
        return self.used is None or key in self.used
