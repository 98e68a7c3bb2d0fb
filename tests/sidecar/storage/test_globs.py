import glob

from hypothesis import given
from hypothesis import strategies as st

from tunelet_sidecar.storage.globs import Glob, split_glob

FILES = ["a.csv", "b.csv", "a/a.csv", "a/b.json", "a/b/a.csv", "b/a/b/b.csv"]
PARTS = st.sampled_from(["a", "b", "*", "**", "?", "[!a]", "*.csv", "a.*"])


@given(st.lists(PARTS, min_size=1, max_size=4))
def test_a_glob_matches_what_pythons_does_and_all_below_that(tmp_path_factory, parts):
    root = tmp_path_factory.getbasetemp() / "globbed"
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    pattern = "/".join(parts)
    found = [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    expected = [name for name in FILES if any((root / name).is_relative_to(path) for path in found)]
    matched = [name for name in FILES if Glob(pattern).matches(name)]
    if parts[-1] != "**":  # Python's versions differ on whether that matches a file before it.
        assert matched == expected
    for name in matched:
        assert "/" not in name or Glob(pattern).may_match_inside(name.rpartition("/")[0])


def test_a_glob_is_split_at_the_folder_of_its_first_wildcard():
    assert split_glob("s3://bucket/data/part-*/a?.csv") == ("s3://bucket/data/", "part-*/a?.csv")
    assert split_glob("*.csv") == ("", "*.csv")
