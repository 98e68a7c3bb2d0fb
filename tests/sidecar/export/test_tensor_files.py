import json

import psutil
import torch
from safetensors.torch import load_file

from tunelet_sidecar.export.tensor_files import write_file, write_shards


def test_safetensors_reads_a_file_that_was_written_one_tensor_at_a_time(tmp_path):
    tensors = {
        "odd": torch.randn(3).bfloat16(),
        "transposed": torch.randn(2, 3).T,
        "flag": torch.tensor([True]),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 4),
    }
    write_file(tensors.items(), tmp_path / "a")
    torch.testing.assert_close(load_file(tmp_path / "a"), tensors, atol=0, rtol=0)


def test_every_tensor_is_aligned_whatever_comes_before_it(tmp_path):
    tensors = {"flag": torch.tensor([True]), "odd": torch.randn(3).bfloat16(), "wide": torch.arange(3)}
    write_file(iter(tensors.items()), tmp_path / "a", names=tensors)
    content = (tmp_path / "a").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    for name, tensor in tensors.items():
        assert (start + header[name]["data_offsets"][0]) % tensor.itemsize == 0


def test_shards_of_more_tensors_than_a_header_holds_are_written_once(tmp_path):
    tensors = {f"layers.0.experts.{number}.weight": torch.randn(1024) for number in range(1500)}
    before = psutil.Process().io_counters().write_chars
    write_shards(tensors.items(), tmp_path)
    written = psutil.Process().io_counters().write_chars - before

    shards = list(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1
    loaded = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    torch.testing.assert_close(loaded, tensors, atol=0, rtol=0)
    assert written < 1.1 * sum(path.stat().st_size for path in tmp_path.iterdir())
