"""Keeps llama.cpp's converter from computing and storing the matrices that would teach us nothing new.

The converter builds each tensor as a lazy graph over the source's tensors, and computes it only as it writes the file.
Tensors whose graphs differ only in the number of their block are made in the same way. So the first of them is stored,
and the others are only listed, under `KEY`. Of a tensor of experts, the first expert is enough.

A tensor whose graph can't be followed is stored whole. This module reads the private fields of the gguf package's lazy
tensors. It imports hf-mixq and gguf only late, since a checkout of llama.cpp brings its own.
"""

import importlib
import json
import math
import os
import re
import runpy
import sys
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch

KEY = "hf_mixq.tensors"
LEAST_WEIGHTS = 1 << 20  # smaller matrices are stored, since they cost little
_Place = tuple[str, int]  # a file of the source, and an offset in it


def install(folder: Path, keep: str) -> None:
    """Patches the gguf package for good. Tensors whose names match the pattern `keep` are stored in any case.

    With an empty pattern, nothing is left out.
    """
    import gguf

    if (folder / "model-decoded.safetensors").exists():
        from hf_mixq.formats.gguf import decoding

        decoding.install(folder)
    if not keep:
        return
    write_header = gguf.GGUFWriter.write_header_to_file

    def write_thin_header(writer: Any, *args: Any, **kwargs: Any) -> None:
        writer.add_string(KEY, json.dumps(_thin_out(writer.tensors[0], _keys_by_place(folder), keep)))
        write_header(writer, *args, **kwargs)

    gguf.GGUFWriter.write_header_to_file = write_thin_header  # type: ignore[method-assign,assignment]


def _keys_by_place(folder: Path) -> dict[_Place, str]:
    import gguf

    reader = getattr(gguf.utility, "SafetensorsLocal", None)  # an old checkout has none, and then all is stored
    files = folder.glob("*.safetensors") if reader else ()
    return {
        _place(tensor): key for file in files for key, tensor in gguf.utility.SafetensorsLocal(file).tensors.items()
    }


def _place(tensor: Any) -> _Place:
    return Path(tensor.data_range.filename).name, tensor.data_range.offset


def _thin_out(tensors: dict[str, Any], keys: Mapping[_Place, str], keep: str) -> list[dict[str, Any]]:
    """Removes tensors from the writer's `tensors`, and returns a list of all that it had."""
    listed = {
        name: {"name": name, "type": info.dtype.name, "shape": list(map(int, info.shape)), "nbytes": int(info.nbytes)}
        for name, info in tensors.items()
    }
    blocks = {name: int(match[1]) for name in tensors if (match := re.match(r"blk\.(\d+)\.", name))}
    firsts: dict[Hashable, str] = {}
    for name in sorted(blocks, key=blocks.__getitem__):
        info = tensors[name]
        if len(info.shape) < 2 or re.search(keep, name):
            continue
        graph = _Graph(keys, blocks[name])
        try:
            first = firsts.setdefault(graph.recipe(info.tensor), name)
        except (AttributeError, KeyError, RecursionError, ValueError):
            continue
        # The converter keeps a few matrices in F32, where the loaded model might have them in less.
        is_large = math.prod(info.shape) >= LEAST_WEIGHTS and "gate_inp" not in name
        if first != name:
            listed[name]["like"] = first
            if is_large:
                del tensors[name]
        elif is_large and len(info.shape) == 3 and (expert := graph.first_expert(info.tensor)) is not None:
            listed[name]["like"] = name
            tensors[name] = replace(info, shape=(1, *info.shape[1:]), nbytes=expert.nbytes, tensor=expert)
    return list(listed.values())


class _Graph:
    def __init__(self, keys: Mapping[_Place, str], block: int) -> None:
        self._keys = keys
        self._block = block

    def recipe(self, value: Any, expert: int | None = None) -> Hashable:
        """Describes how `value` is computed, without the numbers of its block and its `expert`.

        What isn't understood is described by its identity, so that it equals nothing else.
        """
        if _is_lazy(value) and value._data is None:
            parts: Any = (value._func, value._args, value._kwargs, tuple(value._meta.shape))
        elif isinstance(value, list | tuple):
            parts = value
        elif isinstance(value, dict):
            parts = sorted(value.items())
        elif isinstance(value, FunctionType):
            parts = (value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()])
        elif isinstance(value, MethodType):
            parts = (value.__func__, value.__self__)
        elif type(value).__name__ == "LocalTensor":
            key = self._keys[_place(value)].replace(f".{self._block}.", ".{block}.", 1)
            return key.replace(f".{expert}.", ".{expert}."), value.dtype
        else:
            return repr(value) if isinstance(value, int | float | str | slice) else ("object", id(value))
        return tuple(self.recipe(part, expert) for part in parts)

    def first_expert(self, tensor: Any) -> Any:
        """Computes a tensor of experts for the first alone. Returns None if its graph doesn't allow that."""
        count, *others = tensor.shape
        try:
            values = self._with_one_expert(tensor, count)
        except Exception:  # a step that names the number of experts may fail in any way
            return None
        return values if values.shape == (1, *others) else None

    def _with_one_expert(self, value: Any, count: int) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._with_one_expert(item, count) for item in value)
        if not _is_lazy(value):
            return value
        if value._func is torch.stack and value._meta.shape[0] == len(value._args[0]) == count:
            experts, *axis = value._args
            if any([*axis, *value._kwargs.values()]) or len(set(map(self.recipe, experts, range(count)))) > 1:
                raise ValueError("the experts are not made alike")
            return self._with_one_expert(experts[0], 0)[None]
        result = value._func(*self._with_one_expert(value._args, count), **value._kwargs)
        is_of_source = any(type(argument).__name__ == "LocalTensor" for argument in value._args)
        return result[:1] if is_of_source and result.ndim >= 3 and len(result) == count else result


def _is_lazy(value: object) -> bool:
    import gguf

    return isinstance(value, gguf.LazyBase)


def main(keep: str, script: str, folder: str, *others: str) -> None:
    """Runs a converter's script, which takes the model's folder first."""
    checkout = Path(script).parent
    if (checkout / "gguf-py").is_dir() and "NO_LOCAL_GGUF" not in os.environ:
        sys.path.insert(0, str(checkout / "gguf-py"))
    if checkout != Path(__file__).parent:  # our own modules have names that would hide others
        sys.path.insert(0, str(checkout))
    if (checkout / "conversion/base.py").is_file():
        bundled = runpy.run_path(str(Path(__file__).with_name("bundled.py")))
        bundled["allow_any_pre_tokenizer"](importlib.import_module("conversion.base").TextModel)
    install(Path(folder), keep)
    sys.argv = [script, folder, *others]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
