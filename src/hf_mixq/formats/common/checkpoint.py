"""A packed checkpoint as its files show it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import WORD, Scheme
from hf_mixq_spec.errors import MixqError
from hf_mixq.formats import format_of
from hf_mixq.formats.common.format import Format
from hf_mixq.utils.io import read_json
from hf_mixq.utils.shards import StoredTensor, read_headers, weight_files

CONFIG = "config.json"
REPORTS = ("allocation.json", "imatrix_report.json", "quantization_report.json")


@dataclass(frozen=True)
class Checkpoint:
    config: Mapping[str, Any]
    quantization: Format
    stored: Mapping[str, StoredTensor]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        refuse_gguf(folder)
        if not (folder / CONFIG).is_file():
            raise MixqError(f"{folder} is not a checkpoint folder: it has no config.json. Check the path.")
        config = read_json(folder / CONFIG)
        quantization = format_of(config, folder)
        if not (files := weight_files(folder)):
            raise MixqError(f"{folder} has no safetensors weights. Check the path.")
        return cls(config, quantization, read_headers(files))

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """As our modules name and hold them."""
        return self.quantization.translated(self.stored)

    @cached_property
    def packed(self) -> list[str]:
        return [key.rpartition(".")[0] for key in self.tensors if key.endswith((".qweight", ".trits"))]

    def scheme(self, name: str) -> Scheme:
        """The config's scheme, with a group size of −1 spelt out."""
        scheme = self.quantization.scheme(name)
        if scheme.is_float or scheme.group_size > 0 or f"{name}.qweight" not in self.tensors:
            return scheme
        return replace(scheme, group_size=self.tensors[f"{name}.qweight"].shape[0] * WORD // int(scheme.bits))

    def matrix(self, name: str) -> QTensor:
        packing = self.quantization.packing(scheme := self.scheme(name))
        return packing.unpack({part: self.tensors[f"{name}.{part}"].read() for part in packing.parts}, scheme)


def refuse_gguf(path: Path) -> None:
    if not os.path.exists(path / CONFIG) and (
        path.suffix == ".gguf" or (os.path.isdir(path) and any(path.glob("*.gguf")))
    ):
        raise MixqError(f"{path} is a GGUF model, which only eval, check, inspect and push take.")
