"""Reads a model's weights one at a time, under the names and in the shapes that the model has in memory.

On disk they may have other names, or be split into a tensor for each expert. transformers knows those conversions, but
applies them only to a whole model. Quantized weights are dequantized first, one matrix at a time.

Files on disk are read in place. Mounted ones are read by range, ahead of their use, and by the ranks together.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import inside_folder
from tunelet_model.compat.transformers import match_stored_keys, optional_weight_patterns
from tunelet_model.dequantization import stored_format, unsupported_variant
from tunelet_model.quantized_formats import UnsupportedFormatError
from tunelet_model.range_reader import ALONE, RangeReader, Readers
from tunelet_model.ranged_safetensors import open_ranged
from tunelet_model.split_stacks import find_split_stacks
from tunelet_pod.mounts import ByteRange, LocalFile, files_in, is_mounted

INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_ALL = slice(None)
_RUNTIME_SCALE = re.compile(r"(activation|input|output|[qkv]|kv)(_global)?_(scale|zero_point)|weight_format")


def missing_weights(model_name: str, names: Collection[str]) -> JobError:
    """Returns the error for weights that a model's files lack, or hold in another shape."""
    return JobError(
        Reason.MODEL_INVALID,
        f"{model_name} lacks {len(names)} of the weights that its config.json describes, such as {min(names)}",
    )


class StoredWeights:
    """A model's safetensors files. A key is a tensor's name in a file, and a name is a weight's in the model."""

    def __init__(self, folder: Path, model: PreTrainedModel, model_name: str, readers: Readers = ALONE) -> None:
        """Raises a `JobError` if a weight is missing. `model` is on the meta device, and has no adapter yet.

        All of `readers` create theirs together.
        """
        self._readers = readers
        self._reader = RangeReader(files_in(folder)) if is_mounted(folder) else None
        self._model = model
        self._model_name = model_name
        self._format = stored_format(model, model_name)
        try:
            self._files = _files_by_key(folder, self._reader)
        except (OSError, KeyError, ValueError, SafetensorError) as error:
            raise JobError(Reason.MODEL_INVALID, f"{model_name} does not load: {error}") from error
        state = model.state_dict(keep_vars=True)
        self._shapes = {name: tensor.shape for name, tensor in state.items()}
        self._conv1d_weights = {f"{name}.weight" for name, m in model.named_modules() if isinstance(m, Conv1D)}
        self._quantized = self._find_quantized()
        parts = {key for keys in self._quantized.values() for key in keys.values()}
        keys = (self._files.keys() - parts) | self._quantized.keys()
        self._split_stacks = find_split_stacks(model, keys)
        matrices = {key for stack in self._split_stacks.values() for expert in stack for key in expert}
        self._sources, unused = match_stored_keys(model, (keys - matrices) | self._split_stacks.keys(), state)
        self.unused = self._without_quantization_state(unused)
        """The keys that belong to no weight of the model. Of a quantized weight, it has one key and no scales."""
        self._untie_if_stored_apart(state)
        self._share_tied_sources(state)
        self._check_complete(state)

    def _find_quantized(self) -> dict[str, dict[str, str]]:
        """Returns the keys of each quantized weight's parts, by the key that the weight would have unquantized."""
        try:
            matches = [self._format.match(key, self._files) for key in self._files]
        except UnsupportedFormatError as error:
            raise unsupported_variant(self._model, self._model_name, error) from None
        quantized = dict(match for match in matches if match)
        missing = [key for keys in quantized.values() for key in keys.values() if key not in self._files]
        if missing:
            raise missing_weights(self._model_name, missing)
        return quantized

    def _without_quantization_state(self, unused: list[str]) -> list[str]:
        """Drops what a quantized model stores for its own kernels, such as the scales of activations."""
        if not self._quantized:
            return unused
        unused_keys = set(unused)
        loaded_modules = {key.rpartition(".")[0] for key in self._quantized if key not in unused_keys}
        kept = []
        for key in unused:
            module, _, attribute = key.rpartition(".")
            if module not in loaded_modules and not _RUNTIME_SCALE.fullmatch(attribute):
                kept.append(key)
        return kept

    def _untie_if_stored_apart(self, state: dict[str, Tensor]) -> None:
        """Unties weights whose stored values differ, as transformers does, whatever config.json says.

        Merging an adapter that has trained the head makes such files.
        """
        for name, tied_to in self._model.all_tied_weights_keys.items():
            if name not in self or tied_to not in self:
                continue
            dtype = state[name].dtype
            with self.reading_ahead([(name, _ALL), (tied_to, _ALL)]):
                differ = self._digest(name, dtype) != self._digest(tied_to, dtype)
            if differ:
                owner, _, attribute = name.rpartition(".")
                state[name] = torch.nn.Parameter(torch.empty_like(state[name]))
                setattr(self._model.get_submodule(owner), attribute, state[name])
                self._model.config.tie_word_embeddings = False
                self._model.config.get_text_config().tie_word_embeddings = False

    def _digest(self, name: str, dtype: torch.dtype) -> bytes:
        """Hashes a weight, so that a model's two largest tensors are never in memory together."""
        return hashlib.sha256(self.read(name, dtype).view(torch.uint8).numpy().data).digest()

    def _share_tied_sources(self, state: dict[str, Tensor]) -> None:
        """Makes tied weights readable under each of their names, since the files may hold either."""
        by_tensor = {id(state[name]): source for name, source in self._sources.items() if not source.converter}
        for name, tensor in state.items():
            if id(tensor) in by_tensor:
                self._sources.setdefault(name, by_tensor[id(tensor)])

    def _check_complete(self, state: dict[str, Tensor]) -> None:
        patterns = optional_weight_patterns(self._model)
        missing = []
        for name, tensor in state.items():
            is_optional = not tensor.is_meta and any(re.search(pattern, name) for pattern in patterns)
            if name not in self and not is_optional:
                missing.append(name)
        if missing:
            raise missing_weights(self._model_name, missing)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def stored_key(self, name: str) -> str | None:
        """Returns a weight's key, as it would be unquantized. A converted or merely tied weight has none of its own."""
        source = self._sources.get(name)
        if not source or source.converter or source.target != name:
            return None
        return source.keys[None][0]

    @property
    def is_in_place(self) -> bool:
        """Whether the files are on disk, where reading a weight again fetches nothing."""
        return self._reader is None

    @contextmanager
    def reading_ahead(self, reads: Iterable[tuple[str, slice]], same_experts: Readers = ALONE) -> Iterator[None]:
        """Fetches ahead for the `with` block, which calls `read` with these names and experts, in this order.

        All ranks enter it together. `same_experts` are those that read the same slices as this one.
        """
        if self._reader is None:
            yield
            return
        shared: list[ByteRange] = []
        of_experts: list[ByteRange] = []
        for name, experts in reads:
            ranges = self._ranges(name, experts)
            is_shared = experts == _ALL or ranges == self._ranges(name, _ALL)
            (shared if is_shared else of_experts).extend(ranges)
        with self._reader.reading_ahead(shared, self._readers), self._reader.reading_ahead(of_experts, same_experts):
            yield

    def _ranges(self, name: str, experts: slice) -> list[ByteRange]:
        """Returns the bytes that `read` asks for. A quantized matrix is read whole, with all its blocks' scales."""
        source = self._sources[name]
        if not source.converter:
            return self._key_ranges(source.keys[None][0], experts)
        wanted = experts if source.stacks_experts else _ALL
        keys = [key for keys in source.keys.values() for key in keys[wanted]]
        return [byte_range for key in keys for byte_range in self._key_ranges(key, _ALL)]

    def _key_ranges(self, key: str, experts: slice) -> list[ByteRange]:
        if key in self._split_stacks:
            matrices_of_experts = chain.from_iterable(self._split_stacks[key][experts])
            return [byte_range for matrix in matrices_of_experts for byte_range in self._key_ranges(matrix, _ALL)]
        slices = [(key, experts)]
        if key in self._quantized:
            parts = list(self._quantized[key].values())
            shape = self._stored_shape(parts[0])
            matrices: Iterable[int | None] = range(shape[0])[experts] if len(shape) > 2 else [None]
            slices = [(part, self._part_slice(part, expert)) for expert in matrices for part in parts]
        return [self._files[part].get_slice(part).byte_range(first_dim) for part, first_dim in slices]

    def _part_slice(self, part_key: str, expert: int | None) -> slice:
        """Returns what one matrix needs of a part of a quantized weight. A stack may have one scale for all."""
        if expert is None or self._stored_shape(part_key) in ([], [1]):
            return _ALL
        return slice(expert, expert + 1)

    def read(self, name: str, dtype: torch.dtype, experts: slice = _ALL) -> Tensor:
        """Returns a weight on the CPU, or the slice `experts` of its first dimension without reading the rest."""
        with ExitStack() as stack:
            if self._reader and not self._reader.is_reading_ahead:
                stack.enter_context(self._reader.reading_ahead(self._ranges(name, experts), ALONE))
            return self._read(name, dtype, experts)

    def _read(self, name: str, dtype: torch.dtype, experts: slice) -> Tensor:
        source = self._sources[name]
        shape = self._shapes[name]
        if not source.converter:
            key = source.keys[None][0]
            if key in self._split_stacks:
                return self._read_split_stack(name, key, dtype, experts)
            if key in self._quantized:
                return self._read_quantized(name, key, dtype, experts)
            self._check_shape(name, self._stored_shape(key), shape)
            return self._read_key(key, dtype, experts)
        read_key = partial(self._read_key, dtype=dtype, experts=_ALL)
        if source.stacks_experts:
            for keys in source.keys.values():
                self._check_shape(name, [len(keys)], shape[:1])
            tensor = source.convert(self._model, read_key, experts)[name]
            self._check_shape(name, tensor.shape[1:], shape[1:])
            return tensor.contiguous()
        tensor = source.convert(self._model, read_key, _ALL)[name]
        self._check_shape(name, tensor.shape, shape)
        return tensor.contiguous() if experts == _ALL else tensor[experts].clone()

    def read_unused(self, key: str, dtype: torch.dtype) -> Tensor:
        """Returns a tensor of `unused`: in `dtype` if it is quantized, and otherwise as it is stored."""
        if key in self._quantized:
            return self._dequantize(key, dtype, _ALL)
        return read_slice(self._files[key], key, _ALL)

    def _check_shape(self, name: str, found: Collection[int], expected: Collection[int]) -> None:
        if list(found) != list(expected):
            raise missing_weights(self._model_name, [name])

    def _stored_shape(self, key: str) -> list[int]:
        shape: list[int] = self._files[key].get_slice(key).get_shape()
        return shape

    def _read_quantized(self, name: str, key: str, dtype: torch.dtype, experts: slice) -> Tensor:
        tensor = self._dequantize(key, dtype, experts)
        if name in self._conv1d_weights and self._format.replaces_conv1d:
            tensor = tensor.T.contiguous()
        self._check_shape(name, tensor.shape, torch.empty(self._shapes[name], device="meta")[experts].shape)
        return tensor

    def _read_split_stack(self, name: str, key: str, dtype: torch.dtype, experts: slice) -> Tensor:
        count, *matrix_shape = self._shapes[name]
        self._check_shape(name, [len(self._split_stacks[key])], [count])
        wanted = self._split_stacks[key][experts]
        stack = torch.empty(len(wanted), *matrix_shape, dtype=dtype)
        for index, keys in enumerate(wanted):
            matrix = torch.cat([self._read_key(part, dtype, _ALL) for part in keys]).T
            self._check_shape(name, matrix.shape, matrix_shape)
            stack[index] = matrix
        return stack

    def _read_key(self, key: str, dtype: torch.dtype, experts: slice) -> Tensor:
        if key in self._quantized:
            return self._dequantize(key, dtype, experts)
        tensor = read_slice(self._files[key], key, experts)
        is_packed = tensor.element_size() == 1 and tensor.dtype != torch.bool
        if is_packed and dtype.is_floating_point:
            raise JobError(Reason.MODEL_INVALID, f"{self._model_name} lacks the scales of the quantized weight {key}")
        return tensor.to(dtype)

    def _dequantize(self, key: str, dtype: torch.dtype, experts: slice) -> Tensor:
        """Returns a matrix, or the slice `experts` of a stack. Only one matrix at a time is held in float32."""
        values_key = next(iter(self._quantized[key].values()))
        shape = self._stored_shape(values_key)
        if len(shape) <= 2:
            return self._dequantize_matrix(key, None)[experts].to(dtype).contiguous()
        wanted = range(shape[0])[experts]
        stack = torch.empty(0)
        for index, expert in enumerate(wanted):
            matrix = self._dequantize_matrix(key, expert)
            if index == 0:
                stack = torch.empty(len(wanted), *matrix.shape, dtype=dtype)
            stack[index] = matrix
        return stack

    def _dequantize_matrix(self, key: str, expert: int | None) -> Tensor:
        parts = {}
        for role, part_key in self._quantized[key].items():
            first_dim = self._part_slice(part_key, expert)
            part = read_slice(self._files[part_key], part_key, first_dim)
            parts[role] = part if first_dim == _ALL else part[0]
        try:
            return self._format.dequantize(key, parts)
        except UnsupportedFormatError as error:
            raise unsupported_variant(self._model, self._model_name, error) from None
        except (IndexError, KeyError, RuntimeError, ValueError, ZeroDivisionError) as error:
            if "can't allocate memory" in str(error):
                raise
            message = f"{self._model_name} does not load: the parts of the quantized weight {key} do not fit: {error}"
            raise JobError(Reason.MODEL_INVALID, message) from error


def read_slice(file: Any, key: str, first_dim: slice) -> Tensor:
    """Reads a slice of a tensor's first dimension from an open safetensors file, as it is stored."""
    tensor: Tensor = file.get_tensor(key) if first_dim == _ALL else file.get_slice(key)[first_dim]
    return tensor


def read_state_dict(folder: Path, readers: Readers, device: torch.device) -> dict[str, Tensor]:
    """Returns all tensors of a mounted model as they are stored, on `device`. All of `readers` call it together."""
    reader = RangeReader(files_in(folder))
    files = _files_by_key(folder, reader)
    with reader.reading_ahead([file.get_slice(key).byte_range(_ALL) for key, file in files.items()], readers):
        return {key: file.get_tensor(key).to(device) for key, file in files.items()}


class _FileOnDisk:
    """A safetensors file whose slices are read by range. With `pread`, the library reads the whole tensor for each."""

    def __init__(self, path: Path) -> None:
        library_file = safe_open(path, "pt", backend="pread")
        (ranged,) = open_ranged(RangeReader({path.name: LocalFile(path, path.stat().st_size)}), [path.name])
        self.offset_keys = library_file.offset_keys
        self.get_tensor = library_file.get_tensor
        self.get_slice = ranged.get_slice


def _files_by_key(folder: Path, reader: RangeReader | None) -> dict[str, Any]:
    """Returns the open file of each key. With mmap, every page read would count as used memory."""
    names = [_SINGLE_FILE]
    if _SINGLE_FILE not in files_in(folder):
        weight_map = json.loads((folder / INDEX).read_bytes())["weight_map"]
        names = sorted(map(inside_folder, set(weight_map.values())))
    files: Sequence[Any] = open_ranged(reader, names) if reader else [_FileOnDisk(folder / name) for name in names]
    return {key: file for file in files for key in file.offset_keys()}
