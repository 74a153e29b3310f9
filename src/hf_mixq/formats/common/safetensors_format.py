"""The base class of the formats that keep a config.json beside safetensors files, as Transformers does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

from transformers import PreTrainedModel

from hf_mixq.formats.common.format import Format, Prepared
from hf_mixq.formats.common.layout import ModelLayout
from hf_mixq.formats.common.runtimes import MARLIN, OWN_MODULES, SGLANG, TRANSFORMERS, VLLM, VLLM_CPU, with_float_head
from hf_mixq.formats.common.serving import Beside, Use, in_server, in_transformers
from hf_mixq.hf.model.caches import ServedShape
from hf_mixq.hf.model.key_mapping import KeyMapping
from hf_mixq.hf.model.structure import ModelStructure, head_counts
from hf_mixq.hf.sources.origin import text_section
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.hf.trial import STOCK_LOADER
from hf_mixq.quant import (
    FLOAT,
    USUAL_SPLITS,
    BitMap,
    Integer,
    Layer,
    QuantizedModel,
    Runtime,
    Scheme,
    head_split_objection,
)
from hf_mixq.spec import OWN, STOCK, MixqError
from hf_mixq.spec.reports import Requirements
from hf_mixq.utils import LazyTensor, to_json
from hf_mixq.utils.shards import header_bytes, write_shards

_TESTED_VLLM = "0.32"


@dataclass(frozen=True)
class SafetensorsFormat(Format):
    """A subclass must say how to `build` its config, which `scheme` that gives a layer, and how to `read` its tensors.

    The `…_faults` methods serve `hf-mixq check`. This class itself stands for a `quant_method` that hf-mixq lacks.
    """

    runtimes: ClassVar[tuple[Runtime, ...]] = (VLLM, MARLIN, VLLM_CPU, SGLANG, TRANSFORMERS, OWN_MODULES)
    usage: ClassVar[str] = "common/usage.md.jinja"
    # These runtimes accept different checkpoints, so `check` reports on each of them.
    compared_runtimes: ClassVar[tuple[str, ...]] = ()
    stem: ClassVar[str] = "model"  # the start of the weight files' names
    required: ClassVar[tuple[str, ...]] = ()  # the keys that `quantization_config` must have

    @classmethod
    def limited(cls, structure: ModelStructure, model: PreTrainedModel) -> ModelStructure:
        """Returns `structure` with marks on the layers that this format's loaders can't take packed."""
        return with_float_head(structure, model)

    @classmethod
    def outline(
        cls, model: PreTrainedModel, structure: ModelStructure, names: KeyMapping, stored: Mapping[str, Any]
    ) -> Prepared:
        layer_weights = {layer.parameter for layer in structure.layers}
        tied = model.all_tied_weights_keys
        total = sum(tensor.nbytes + header_bytes(tensor.key, len(tensor.shape)) for tensor in names.unloaded)
        state = model.state_dict()
        for key, tensor in state.items():
            if key not in layer_weights and (key not in tied or (cls.keeps_tied_copies and key in names.direct)):
                source = next(iter(names.direct.get(key, ())), None)
                total += (source or tensor).nbytes + header_bytes(source.key if source else key, tensor.ndim)
        for layer in structure.layers:
            name = names.stored_name(layer)
            total += cls.header_bytes(name)
            if f"{layer.fused_in}_bias" in state:  # a fused bias is stored as one tensor for each expert
                total += header_bytes(f"{name}.bias")
        return Prepared(cls.limited(structure, model), names, total, cls.build)

    @classmethod
    def beside_weights(cls, runtime: Runtime, shape: ServedShape, use: Use) -> Beside:
        return in_server(shape, use, runtime.name != VLLM_CPU.name) if runtime.server else in_transformers(shape, use)

    @classmethod
    def header_bytes(cls, layer: str) -> int:
        """Returns an upper bound on the bytes that a packed layer's tensors add to a file's header."""
        return 3 * header_bytes(f"{layer}.negative_scales")

    def stored(self, model: QuantizedModel) -> dict[str, LazyTensor]:
        """Returns the tensors as the files hold them."""
        layers = {name: layer.repacked(self.packing(layer.scheme)) for name, layer in model.layers.items()}
        return replace(model, layers=layers).tensors

    def size(self, model: QuantizedModel) -> tuple[int, int | None]:
        return sum(tensor.nbytes for tensor in self.stored(model).values()), None

    def config(self, settings: Mapping[str, Any], first_file: str) -> dict[str, Any]:
        """Returns the contents of config.json."""
        return {**settings, "quantization_config": dict(self.fields)}

    def write(self, folder: Path, model: QuantizedModel, shard_bytes: int) -> None:
        first = write_shards(folder, self.stored(model), self.stem, shard_bytes)
        settings = {
            key: value for key, value in model.config.items() if key not in ("quantization", "transformers_weights")
        }
        if self.needs_bfloat16:  # if the config said float32, loaders would run the model in fp16
            settings = _in_bfloat16(settings)
        (folder / CONFIG).write_text(to_json(self.config(settings, first)), "utf-8")

    @classmethod
    def recognized(cls, config: Mapping[str, Any], where: object) -> Self | None:
        fields = config.get("quantization_config") or text_section(config, where).get("quantization_config")
        return cls(fields) if isinstance(fields, dict) and cls.name in ("", fields.get("quant_method")) else None

    @classmethod
    def bit_map(cls, document: Mapping[str, Any], where: object) -> BitMap | None:
        """Reads each layer's scheme from `document`, a config in this format. Returns None if it can't."""
        return None

    def require_valid(self, where: object) -> None:
        if not isinstance(self.provenance, dict):
            raise MixqError(f'{where}: "hf_mixq" in quantization_config is not an object.')

    @property
    def method(self) -> str:
        return str(self.fields.get("quant_method"))

    @property
    def unreadable(self) -> str | None:
        """Says why hf-mixq can't unpack this checkpoint, if it can't."""
        return f"its quant_method is {self.method!r}, which hf-mixq doesn't know"

    @property
    def rounds_cache(self) -> bool:
        """Says whether attention modules have scales for an FP8 KV cache."""
        return False

    def scheme(self, name: str) -> Scheme:
        """Returns the layer's scheme, reading the config as loaders do."""
        return FLOAT

    def read(self, config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> QuantizedModel:
        """Turns the files' tensors back into a model. Damaged tensors are kept as they are, for `check` to judge."""
        return QuantizedModel(config, {}, tensors)

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        yield from filter(None, [self.unreadable])
        yield from (f"the {self.method} format needs `{key}`" for key in self.required if key not in self.fields)

    def file_faults(self, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
        """Yields the faults in the stored tensors that `read` would hide, each as "layer: why"."""
        yield from ()

    def layer_faults(self, layer: Layer, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        yield from ()

    def split_faults(self, model: QuantizedModel, ways: int) -> Iterator[str]:
        """Yields the faults that show in a server with `ways` tensor-parallel ranks, each as "layer: why"."""
        yield from ()

    def notes(self, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        yield from ()

    def keeps_float(self, name: str, runtime: Runtime) -> bool:
        """Says whether loaders know that this layer is float."""
        return self.scheme(name).is_float

    def has_entry(self, fused: str) -> bool:
        """Says whether a server finds a fused layer by its own name, and so doesn't look its parts up."""
        return False

    def gpus(self) -> list[str]:
        """Returns a line on which GPUs run each of the checkpoint's types that has hardware needs of its own."""
        return []

    @property
    def needs_bfloat16(self) -> bool:
        return bool(self.provenance.get("needs_bfloat16"))

    def requirements(
        self, layout: ModelLayout, model: QuantizedModel, text_config: object, loaders: Sequence[str]
    ) -> Requirements:
        target = self.runtime(layout.runtime.name) or layout.runtime
        heads = head_counts(text_config)

        def loads(runtime: Runtime, ways: int = 1) -> bool:
            faults = chain(
                runtime.misfits(layout.layers, ways), self.split_faults(model, ways) if runtime.server else ()
            )
            is_unproven = runtime.name == STOCK and self.rounds_cache and STOCK_LOADER not in loaders
            return not (is_unproven or head_split_objection(*heads, ways=ways) or any(faults))

        # Servers are listed only if the plan was made for a server. Any other plan may give different schemes to layers
        # that a server fuses.
        candidates = [runtime for runtime in self.runtimes if target.server or not runtime.server]
        widths = (
            {scheme.bits for scheme in layout.packed.values() if isinstance(scheme, Integer)}
            if target.server
            else set()
        )
        kernels = {"Marlin, or Machete and Humming on sm90": widths & {4, 8}, "Humming": widths - {4, 8}}
        splits = sorted({*USUAL_SPLITS, layout.tensor_parallel}) if target.server else []
        runtimes = [runtime.name for runtime in candidates if runtime.name in (target.name, OWN) or loads(runtime)]
        return super().requirements(layout, model, text_config, loaders) | {
            "runtimes": runtimes,
            "vllm_kernels": [name for name, used in kernels.items() if used],
            "gpus": self.gpus() if target.server else [],
            "vllm_version": _TESTED_VLLM if target.server else None,
            "tensor_parallel_sizes": [ways for ways in splits if loads(target, ways)],
            # The rehearsal's small copy has only schemes that Transformers loads. The real plan may have others, so
            # Transformers is listed only if it loads the real plan too.
            "rehearsed_in": [loader for loader in loaders if loader != STOCK_LOADER or STOCK in runtimes],
        }


def _in_bfloat16(config: Mapping[str, Any]) -> dict[str, Any]:
    changed = {**config, "dtype": "bfloat16"}
    if "torch_dtype" in config:
        changed["torch_dtype"] = "bfloat16"
    if isinstance(config.get("text_config"), dict):
        changed["text_config"] = _in_bfloat16(config["text_config"])
    return changed
