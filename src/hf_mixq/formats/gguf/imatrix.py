"""Importance matrices in the files of llama.cpp (GGUF) and oMLX (.npz)."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hf_mixq.formats.gguf.files import GgufTensor, Metadatum, is_gguf, open_reader, write_model
from hf_mixq.hf.errors import refusing
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import ImportedImatrix, Layer, portable_name
from hf_mixq.spec import MixqError, format_size, listing, warn
from hf_mixq.utils import file_digest, replacing, require_file
from hf_mixq.utils.io import MAX_TENSOR_FILE_BYTES

MOST_ENTRIES = 1_000_000
_MOST_READS = 200_000
Entries = dict[str, tuple[NDArray[Any], NDArray[Any]]]  # by name: squares [experts, columns] and counts [experts]


def _may_be_imatrix(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"GGUF", b"PK\x03\x04", b"PK\x05\x06")  # the last is an empty archive


def read_entries(path: Path) -> Entries:
    require_file(path, MAX_TENSOR_FILE_BYTES)
    if not _may_be_imatrix(path):
        raise MixqError(f"{path} is neither GGUF nor .npz. Convert an older llama.cpp imatrix with llama-imatrix.")
    with refusing(f"{path} is damaged or no imatrix", "Make it again."):
        if is_gguf(path):
            entries = _entries({tensor.name: tensor.data for tensor in open_reader(path, _MOST_READS).tensors})
        else:
            entries = _npz_entries(path)
    if not entries:
        raise MixqError(f"{path} holds no `in_sum2` entries, so it is no imatrix. Check the path.")
    return entries


def _npz_entries(path: Path) -> Entries:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        members = arrays.zip.infolist()
        if len(members) > MOST_ENTRIES or sum(member.file_size for member in members) > MAX_TENSOR_FILE_BYTES:
            raise ValueError(f"it unpacks to over {format_size(MAX_TENSOR_FILE_BYTES)} or {MOST_ENTRIES} entries")
        return _entries(arrays)


def _entries(arrays: Mapping[str, NDArray[Any]]) -> Entries:
    entries = {}
    for key in arrays:
        if key.endswith(".in_sum2"):
            name = key.removesuffix(".in_sum2")
            counts = np.array(arrays[f"{name}.counts"], np.float64).ravel()
            squares = np.array(arrays[key], np.float32).reshape(len(counts), -1)
            if not all((np.isfinite(values) & (values >= 0)).all() for values in (squares, counts)):
                raise ValueError(f"{name} has negative or non-finite values")
            entries[name] = (squares, counts)
    return entries


def _shared_name(layer: Layer) -> tuple[str, int]:
    """Returns the name of a layer's entry in an imatrix, and the layer's row in that entry.

    Both llama.cpp and oMLX keep one projection of all of a block's experts in one entry, with a row for each expert.
    """
    expert = layer.expert
    return (f"{expert.group}.{expert.projection}", expert.index) if expert else (layer.name, 0)


def gguf_names(structure: ModelStructure, model_type: str) -> dict[str, str]:
    """Returns llama.cpp's tensor name for each `_shared_name` that it has one for."""
    import gguf

    squashed = model_type.removesuffix("_text").replace("_", "")
    spelt = (squashed, f"{squashed}moe")
    matching = [arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name.replace("-", "").replace("_", "") in spelt]
    relatives = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.DEEPSEEK2, gguf.MODEL_ARCH.QWEN2MOE)
    tables = [gguf.get_tensor_name_map(arch, structure.depth) for arch in (*matching, *relatives)]
    names = {}
    for name in dict.fromkeys(_shared_name(layer)[0] for layer in structure.layers):
        plain = portable_name(name)
        spellings = [name, f"model.{plain}", f"transformer.{plain}", f"backbone.{plain}", plain]
        spellings.append(name.replace(".mixer.experts.", ".mlp.experts."))
        lookups = (table.get_name(spelling) for table in tables for spelling in spellings)
        gguf_name = next(filter(None, lookups), None)
        if gguf_name:
            names[name] = f"{gguf_name}.weight"
    return names


def import_imatrix(path: Path, structure: ModelStructure, model_type: str) -> ImportedImatrix:
    entries = read_entries(path)
    portable = {portable_name(name): entry for name, entry in entries.items()}
    tensor_names = gguf_names(structure, model_type)
    rows = Counter(_shared_name(layer)[0] for layer in structure.layers)
    importance = {}
    counts = {}
    mismatched = []
    for layer in structure.layers:
        name, row = _shared_name(layer)
        entry = entries.get(tensor_names.get(name, "")) or portable.get(portable_name(name))
        if entry is None:
            continue
        squares, tokens = entry
        if squares.shape != (rows[name], layer.columns):
            mismatched.append(layer.name)
        elif tokens[row] >= 1:
            importance[layer.name] = torch.from_numpy(squares[row])
            counts[layer.name] = int(tokens[row])
    if not importance:
        raise MixqError(f"{path} is for another model: none of its entries ({listing(entries, 3)}) fits a layer.")
    return ImportedImatrix(path.name, importance, counts, mismatched, file_digest(path))


def describe_imatrix(path: Path) -> dict[str, Any] | None:
    if not _may_be_imatrix(path):
        return None
    counts = [count for _, tokens in read_entries(path).values() for count in tokens.tolist()]
    return {"kind": "imatrix", "matrices": len(counts), "unseen": counts.count(0), "most_tokens": int(max(counts))}


def write_imatrix(
    path: Path,
    sums: Mapping[str, tuple[Any, Any]],
    structure: ModelStructure,
    model_type: str,
    text: tuple[str, int, int],
) -> None:
    """Writes an imatrix for llama.cpp.

    `sums` maps each layer to the sums of its squared inputs and its number of tokens. `text` holds the dataset's name,
    the number of samples and their length.
    """
    tensor_names = gguf_names(structure, model_type)
    rows = defaultdict(list)
    unnamed = []
    for layer in structure.layers:
        if layer.name not in sums:
            continue
        if name := tensor_names.get(_shared_name(layer)[0]):
            rows[name].append(sums[layer.name])
        else:
            unnamed.append(layer.name)
    if unnamed:
        warn(f"llama.cpp has no name for {listing(unnamed, 3)}, so they are left out.")
    dataset, samples, length = text
    keys = {
        "general.architecture": "imatrix",
        "general.type": "imatrix",
        "imatrix.datasets": [dataset],
        "imatrix.chunk_count": samples,
        "imatrix.chunk_size": length,
    }
    tensors = []
    for name, experts in sorted(rows.items()):
        squares, counts = map(torch.stack, zip(*experts, strict=True))
        tensors += [GgufTensor.of(f"{name}.in_sum2", squares), GgufTensor.of(f"{name}.counts", counts[:, None])]
    with replacing(path) as scratch:
        write_model(scratch, {key: Metadatum.of(key, value) for key, value in keys.items()}, tensors)
