"""The table of each source's share of an epoch, which `preview`, `plan` and the model card show."""

from collections.abc import Iterator

from tunelet_api.report import DataCounts, escape_controls
from tunelet_api.spec import Data


def share_table(data: Data, counts: DataCounts) -> Iterator[str]:
    """Yields the lines of a table with each source's share of an epoch. It is for a fixed-width font."""
    sources = counts.sources or []
    all_tokens = sum(source.trained_tokens for source in sources)
    table = [["source", "rows read", "repeat", "rows in an epoch", "trained tokens"]]
    for source, counted in zip(data.sources or [], sources, strict=True):
        rows = f"{counted.rows:,}"
        examples = _with_share(counted.examples, counts.examples)
        tokens = _with_share(counted.trained_tokens, all_tokens)
        table.append([escape_controls(source.label), rows, f"{source.repeat:g}", examples, tokens])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *figures in table:
        aligned = [figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True)]
        yield "   ".join([name.ljust(widths[0]), *aligned])


def _with_share(count: int, total: int) -> str:
    return f"{count:,} {count / total:6.1%}"
