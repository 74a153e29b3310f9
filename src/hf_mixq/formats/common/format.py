"""What every checkpoint format answers, starting from its `quantization_config`, read as loaders read it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from hf_mixq.quant.layer import Layer, expert_part
from hf_mixq.quant.scheme import FLOAT, Scheme
from hf_mixq_spec.errors import MixqError
from hf_mixq.formats.common.mtp import MtpBlocks
from hf_mixq.quant.types.bitstream import Packing, plain_packing
from hf_mixq.formats.common.runtimes import Runtime
from hf_mixq.quant.types import parse_scheme
from hf_mixq.utils.patterns import compiled
from hf_mixq.utils.shards import SHARD_BYTES, LazyTensor, StoredTensor, header_bytes, write_shards

FORMAT_VERSION = 1
_REGEX_MARKS = re.compile(r"[*+?^$()\[\]{}|\\]")


def most_common(schemes: Iterable[Scheme]) -> Scheme:
    return Counter(scheme for scheme in schemes if not scheme.is_float).most_common(1)[0][0]


def text_section(config: Mapping[str, Any], where: object) -> Mapping[str, Any]:
    """The part of a config.json that describes the language model."""
    if not isinstance(section := config.get("text_config") or config, Mapping):
        raise MixqError(f'{where}: "text_config" is not an object.')
    return section


def _stack_names(fields: Mapping[str, Any]) -> Any:
    return fields.get("block_name_to_quantize") or fields.get("to_quant_block_names") or []


def rule_pattern(rule: str) -> str:
    return rule.removeprefix("-:").removeprefix("+:")


def _require_names(fields: Mapping[str, Any], where: object) -> None:
    names = _stack_names(fields)
    if not isinstance(names, str | list | tuple) or not all(isinstance(name, str) for name in names):
        raise MixqError(f"{where}: block_name_to_quantize is {names!r:.60}. It must be a name or a list of names.")
    rules = map(rule_pattern, fields.get("dynamic") or ())
    for pattern in (*filter(_REGEX_MARKS.search, fields.get("extra_config") or ()), *rules):
        try:
            compiled(pattern)
        except MixqError as error:
            raise MixqError(f"{where}, in its config: {error}") from None


@dataclass(frozen=True)
class ModelFacts:
    model_type: str  # of the config.json that is saved
    dtype: torch.dtype  # of the float tensors that are saved
    expert_names: Mapping[str, str]  # of the projections, where Transformers knows them by others than ours


@dataclass(frozen=True)
class Format:
    """By itself, this stands for a `quant_method` that hf-mixq doesn't know."""

    fields: Mapping[str, Any]
    name: ClassVar[str] = ""
    stem: ClassVar[str] = "model"  # of the weight files' names
    required: ClassVar[tuple[str, ...]] = ()  # keys of the config
    keeps_tied_copies: ClassVar[bool] = True  # where the source has them
    keeps_spare_blocks: ClassVar[bool] = True  # for speculation (MTP), which Transformers never loads
    is_self_contained: ClassVar[bool] = False  # then its files hold the config and the tokenizer too
    is_translated: ClassVar[bool] = False  # then its files have other names or layouts than our modules
    lists_float_layers: ClassVar[bool] = True  # otherwise loaders take a layer that has no scales for float
    default_runtime: ClassVar[str] = "vllm"  # that another tool's checkpoint is checked for
    shard_bytes: ClassVar[int] = SHARD_BYTES
    tags: ClassVar[tuple[str, ...]] = ()  # for the card
    library: ClassVar[str] = ""  # that the Hub shows, if Transformers doesn't load it
    needs: ClassVar[str] = ""  # the card's sentence on what loading it in Transformers takes
    imports: ClassVar[str] = ""  # and the first line of its snippet
    loader_config: ClassVar[str] = ""  # the class of the `quantization_config` that `from_pretrained` must be given

    @classmethod
    def build(cls, schemes: Mapping[str, Scheme], stacks: Sequence[str], runtime: Runtime, ways: int) -> Self:
        """`schemes` has every matrix of the blocks, float ones too, under each name that a loader may know it by."""
        raise NotImplementedError

    def without_prefix(self, stack: str, prefix: str) -> Self:
        """The same, for loaders that take `prefix` off the names of the blocks in `stack`, as `AutoModel` does."""
        return self

    def keeping_float(self, mtp: MtpBlocks) -> Self:
        """The same, for servers that load the blocks for multi-token prediction too. It comes after all other steps."""
        return self

    def for_model(self, model: ModelFacts) -> Self:
        """The same, with what the format must know of the architecture. Refuses one that it can't write."""
        return self

    @classmethod
    def header_bytes(cls, layer: str) -> int:
        """An upper bound on what a packed layer's tensors add to a header."""
        return 3 * header_bytes(f"{layer}.negative_scales")

    def translated(self, tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        """The files' tensors as our modules name and hold them. `write` does the reverse."""
        return tensors

    def config(self, settings: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
        """config.json, from the model's `settings` and what `write` returned."""
        return {
            **{key: value for key, value in settings.items() if key != "quantization"},
            "quantization_config": fields,
        }

    def require_valid(self, where: object) -> None:
        for key in ("extra_config", "dynamic", "hf_mixq"):
            if not isinstance(section := self.fields.get(key) or {}, dict):
                raise MixqError(f'{where}: "{key}" in quantization_config is not an object.')
            if key != "hf_mixq" and (odd := [name for name, entry in section.items() if not isinstance(entry, dict)]):
                raise MixqError(f'{where}: the entry for {odd[0]!r} in "{key}" is not an object.')
        _require_names(self.fields, where)

    def weight_bytes(self, tensors: Mapping[str, LazyTensor]) -> int:
        """What `write` would store for them, without headers."""
        return sum(tensor.nbytes for tensor in tensors.values())

    def write(self, folder: Path, tensors: Mapping[str, LazyTensor], shard_bytes: int) -> dict[str, Any]:
        """Writes the weight files, and returns the `quantization_config` that goes with them."""
        write_shards(folder, tensors, self.stem, shard_bytes)
        return dict(self.fields)

    def packing(self, scheme: Scheme) -> Packing:
        return plain_packing(scheme)

    @property
    def unreadable(self) -> str | None:
        """Why hf-mixq can't unpack this checkpoint, if it can't."""
        return f"its quant_method is {self.method!r}, not auto-round, gptq, compressed-tensors, mlx or hf-mixq"

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        yield from filter(None, [self.unreadable])
        yield from (f"the {self.method} format needs `{key}`" for key in self.required if key not in self.fields)

    def file_faults(self, tensors: Mapping[str, StoredTensor]) -> Iterator[str]:
        """What `translated` would hide, each as "layer: why"."""
        yield from ()

    def layer_faults(self, layer: Layer, scheme: Scheme, runtime: Runtime) -> Iterator[str]:
        yield from ()

    @property
    def method(self) -> str:
        return str(self.fields.get("quant_method"))

    @property
    def provenance(self) -> Mapping[str, Any]:
        return self.fields.get("hf_mixq") or {}

    @property
    def extra(self) -> Mapping[str, Mapping[str, Any]]:
        return self.fields.get("extra_config") or {}

    @cached_property
    def stacks(self) -> tuple[str, ...]:
        names = _stack_names(self.fields)
        return tuple(names.split(",") if isinstance(names, str) else names)

    @cached_property
    def default(self) -> Scheme:
        return parse_scheme(dict(self.fields), "quantization_config")

    @cached_property
    def patterns(self) -> list[str]:
        return [key for key in self.extra if _REGEX_MARKS.search(key)]

    def entry(self, name: str) -> Mapping[str, Any] | None:
        """What the config says of this very name, beyond its defaults."""
        keys = [name] if name in self.extra else [key for key in self.patterns if compiled(key).search(name)]
        return self.extra[keys[0]] if keys else None

    def scheme(self, name: str) -> Scheme:
        entry = self.entry(name)
        if entry is None and (expert := expert_part(name)):
            entry = self.entry(expert.group)
        if entry is None and self.stacks and not name.startswith(self.stacks):
            return FLOAT
        return parse_scheme({**self.fields, **(entry or {})}, f"the config's entry for {name}")
