import pytest

from tests.kit.manifests import spec_of
from tunelet_data.formats.conversations import read_conversations
from tunelet_data.readers.files import DataFile


@pytest.fixture
def conversations(tmp_path):
    """Reads the file `name` of `tmp_path`, after writing `content` to it if that is given."""

    def conversations(name, content=None, id_column=None, **data):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_conversations([DataFile(path, name)], spec_of(data=data).data, id_column))

    return conversations
