"""Memory and time of converting a full checkpoint and of merging an adapter, also to GGUF, against torch and peft.

It needs Linux, and 20 GB of disk under $TMPDIR. Usage: python -m benchmarks.export_memory
"""

import shutil
import sys
import tempfile
from datetime import date
from pathlib import Path
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.local import measure
from tunelet_api import identity
from tunelet_api.stored import MANIFEST, METRICS, Manifest, Provenance
from tunelet_model.base import load_base
from tunelet_model.checkpoint import reader, writer
from tunelet_model.checkpoint.flat_shard import FlatShard
from tunelet_model.loader import LayerwiseLoader
from tunelet_model.train_model import TrainModel
from tunelet_sidecar.output.records import describe, encode

# TinyLlama's: 1.1 billion parameters, 4.4 GB in float32.
SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
RUNS = {"convert": 3, "merge": 1, "gguf": 1}
PEERS = {
    "convert": """
import sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(sys.argv[2], sys.argv[3])
""",
    "merge": """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM
base = AutoModelForCausalLM.from_pretrained(sys.argv[1])
PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
""",
}
PEERS["gguf"] = PEERS["merge"]  # llama.cpp's converter would start from its result.


def _save_checkpoint(base: Path, method: str, folder: Path) -> None:
    """Saves a checkpoint as a single rank would, but without Adam's moments, which a conversion does not open."""
    settings = {"model.uri": str(base), "model.dtype": "float32", "method": method}
    spec = identity.spec_from(settings)
    model, weights = load_base(base, spec, torch.device("cpu"))
    train_model = TrainModel(model, spec)
    list(LayerwiseLoader(train_model, weights, {}).blocks())
    tensors = {name: train_model.get_parameter(trained.path) for name, trained in train_model.trainable.items()}
    for tensor in tensors.values():  # As if trained, so that the export's effect is checked too.
        tensor.data.add_(1e-3)
    writer.save({reader.key(reader.PARAMETERS, n): FlatShard.whole(t) for n, t in tensors.items()}, folder)
    train_model.save_config(folder, str(base), None)
    (folder / METRICS).touch()
    provenance = Provenance(identity="", settings=settings, data_digest="", started_on=date.today())
    (folder / MANIFEST).write_bytes(encode(Manifest(step=1, files=describe(folder), provenance=provenance)))


def main() -> None:
    tunelet = [sys.executable, "-m", "tunelet_cli", "convert"]
    with tempfile.TemporaryDirectory() as name:
        base, full, lora, adapter, out = (Path(name, part) for part in ("base", "full", "lora", "adapter", "out"))
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(base)
        AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES)).save_pretrained(base)
        _save_checkpoint(base, "full", full)
        _save_checkpoint(base, "lora", lora)
        size = sum(file.stat().st_size for file in full.glob("*.distcp"))
        adapter_memory, _ = measure([*tunelet, lora, adapter])
        print(f"{size / 1e9:.1f} GB of weights; converting their adapter takes {adapter_memory / 1e6:,.0f} MB\n")
        print("| | peak memory | the peer's | time | the peer's |\n|---|---|---|---|---|")
        tasks = (("convert", full, ()), ("merge", adapter, ("--merged",)), ("gguf", adapter, ("--gguf", "q8_0")))
        for task, source, options in tasks:
            ours = []
            peers = []
            for _ in range(RUNS[task]):
                out.mkdir()
                ours.append(measure([*tunelet, source, out / "tunelet", *options]))
                shutil.rmtree(out / "tunelet")
                peers.append(measure([sys.executable, "-c", PEERS[task], base, source, out / "peer"]))
                shutil.rmtree(out)
            memory, seconds = map(median, zip(*ours, strict=True))
            peer_memory, peer_seconds = map(median, zip(*peers, strict=True))
            print(
                f"| {task} | {memory / 1e6:,.0f} MB ({memory / peer_memory:.0%}) | {peer_memory / 1e6:,.0f} MB "
                f"| {seconds:.1f} s ({seconds / peer_seconds:.0%}) | {peer_seconds:.1f} s |"
            )


if __name__ == "__main__":
    main()
