"""The tables of a run as Markdown. They are saved whenever they grow, so a run that is cut short loses little."""

import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

Row = Sequence[str]


class Report:
    """Tables by their headers, each with the rows of several workloads."""

    def __init__(self, introduction: str, file: Path | None) -> None:
        self._introduction = introduction
        self._file = file
        self._began = time.monotonic()
        self._tables: dict[Row, dict[str, list[Row]]] = {}
        self.paragraphs: list[str] = []
        self.is_complete = True

    def add(self, header: Row, name: str, *rows: Row) -> None:
        """Adds rows to a table, below the others of that workload."""
        self._tables.setdefault(header, {}).setdefault(name, []).extend(rows)

    @contextmanager
    def measuring(self, part: str) -> Iterator[None]:
        """Saves the report after the block. If the block fails, the report says so and the run continues."""
        print(f"{time.monotonic() - self._began:.0f} s: measuring {part}", file=sys.stderr, flush=True)
        try:
            yield
        except BaseException as error:
            self.is_complete = False
            self.paragraphs.append(f"Not measured: {part} ({type(error).__name__}).")
            if not isinstance(error, Exception):
                raise
            traceback.print_exc()
        finally:
            if self._file:
                self._file.write_text(self.text(), encoding="utf-8")

    def text(self) -> str:
        """Returns all that has been measured."""
        blocks = [self._introduction]
        for header, by_workload in self._tables.items():
            rows = [row for rows in by_workload.values() for row in rows]
            lines = [f"| {' | '.join(row)} |".replace("  ", " ") for row in (header, *rows)]
            lines.insert(1, "|---" * len(header) + "|")
            blocks.append("\n".join(lines))
        duration = f"The run took {(time.monotonic() - self._began) / 60:.0f} minutes."
        return "\n\n".join([*blocks, *self.paragraphs, duration]) + "\n"
