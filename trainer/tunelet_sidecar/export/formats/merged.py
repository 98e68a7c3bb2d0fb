"""`merged/`: the base model with the adapter merged into its weights, which any server can load."""

from pathlib import Path

from tunelet_api.spec import Spec
from tunelet_api.stored import FINAL, MERGED
from tunelet_sidecar.export.format import FinalExport, Format


class Merged(Format):
    """The output format of `output.merged`."""

    name = MERGED
    description = "A model with its adapter merged in"
    file_patterns = ()
    is_transformers_model = True
    hint_if_missing = f"`tunelet convert --merged` makes it from {FINAL}/"

    def is_wanted(self, spec: Spec) -> bool:
        return spec.output.merged

    def convert(self, source: FinalExport, target: Path) -> None:
        source.exporter.merge(source.folder, target, source.push_shard(self.name))


FORMAT = Merged()
