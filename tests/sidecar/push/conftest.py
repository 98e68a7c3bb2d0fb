import random

import pytest

from tests.kit import work
from tests.kit.manifests import spec_of
from tunelet_api.spec import Storage
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.push.folder import StoredFolder
from tunelet_sidecar.storage import open_store
from tunelet_sidecar.storage.transfer import PART_BYTES

FILES = {
    "model.safetensors": random.Random(0).randbytes(PART_BYTES + 1001),
    "small.safetensors": b"weights",
    "README.md": b"# A model\n",
    "empty.txt": b"",
    f"additional_chat_templates/{'long-' * 30}é.jinja": b"{{ messages }}",
}


@pytest.fixture
def stored(tmp_path):
    """A function that stores `FILES`, with some changed or (as None) left out, in `out/NAME`. It returns the folder."""
    output = Output(open_store(str(tmp_path / "out"), Storage()))

    def store(name="final", changes=()):
        source = tmp_path / f"source-{name}"
        for file, content in (FILES | dict(changes)).items():
            if content is not None:
                (source / file).parent.mkdir(parents=True, exist_ok=True)
                (source / file).write_bytes(content)
        output.publish(source, name, 7, work.provenance(spec_of()), lambda: None)
        return StoredFolder(output, name)

    return store
