"""Matches the paths below a folder against a glob. It works on names alone, so it is the same for every store."""

import re
from fnmatch import fnmatchcase

_WILDCARD = re.compile(r"[*?\[]")


def has_wildcard(text: str) -> bool:
    """Returns whether a path can be read as a glob."""
    return _WILDCARD.search(text) is not None


def split_glob(path: str) -> tuple[str, str]:
    """Returns the folder before a path's first wildcard, with its last slash, and the rest."""
    wildcard = _WILDCARD.search(path)
    end = path.rfind("/", 0, wildcard.start()) + 1 if wildcard else len(path)
    return path[:end], path[end:]


class Glob:
    """`*`, `?` and `[0-9]` match within a name, and `**` any number of folders. An empty glob matches everything."""

    def __init__(self, pattern: str = "") -> None:
        self.parts = [part for part in pattern.split("/") if part]

    def matches(self, path: str) -> bool:
        """Returns whether the glob matches the path, or a folder that the path is in."""
        return len(self.parts) in self._positions(path)

    def may_match_inside(self, folder: str) -> bool:
        """Returns whether anything below the folder can match."""
        return bool(self._positions(folder))

    def _positions(self, path: str) -> set[int]:
        """Returns each number of the glob's parts that can have been used up at the end of the path."""
        positions = self._skipping_double_stars({0})
        for name in path.split("/"):
            following = set()
            for position in positions:
                if position == len(self.parts) or self.parts[position] == "**":
                    following.add(position)
                elif name == self.parts[position] or fnmatchcase(name, self.parts[position]):
                    following.add(position + 1)
            positions = self._skipping_double_stars(following)
        return positions

    def _skipping_double_stars(self, positions: set[int]) -> set[int]:
        for position, part in enumerate(self.parts):
            if part == "**" and position in positions:
                positions.add(position + 1)
        return positions
