import json

import pytest

from tests.kit.manifests import spec_of
from tunelet_data.formats.conversations import read_conversations
from tunelet_data.readers.files import DataFile


@pytest.fixture
def read(tmp_path):
    def read(*rows, **data):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return list(read_conversations([DataFile(tmp_path / "a.jsonl", "a.jsonl")], spec_of(data=data).data))

    return read
