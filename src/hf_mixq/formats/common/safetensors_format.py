"""The base class of the formats that keep a config.json beside safetensors files, as Transformers does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from transformers import PreTrainedModel

from hf_mixq.formats.common.format import Format, Prepared
from hf_mixq.formats.common.layout import Blueprint, ModelLayout
from hf_mixq.formats.common.runtimes import FLOAT_HEADS, MARLIN, OWN_MODULES, SGLANG, TRANSFORMERS, VLLM, VLLM_CPU
from hf_mixq.formats.common.serving import Beside, Use, in_server, in_transformers
from hf_mixq.hf.model.served_shape import ServedShape
from hf_mixq.hf.model.structure import ModelStructure, head_counts
from hf_mixq.hf.sources.origin import text_section
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.hf.trial import STOCK_LOADER
from hf_mixq.quant import (
    FLOAT,
    USUAL_SPLITS,
    Integer,
    Layer,
    QuantizedModel,
    Runtime,
    Scheme,
    SpecialCase,
    head_split_objection,
)
from hf_mixq.spec import OWN, STOCK, MixqError
from hf_mixq.spec.reports import Requirements
from hf_mixq.utils import LazyTensor, TensorInfo, to_json
from hf_mixq.utils.shards import header_bytes, write_shards

_TESTED_VLLM = "0.32"


@dataclass(frozen=True)
class SafetensorsFormat(Format):
    """A subclass implements `build` (its config), `scheme` (a layer's, from that config) and `read` (its tensors).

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
        if model.config.model_type not in FLOAT_HEADS.split():
            return structure
        layers = (
            replace(layer, special_case=SpecialCase.FLOAT_HEAD) if layer.name == structure.head else layer
            for layer in structure.layers
        )
        return replace(structure, layers=tuple(layers))

    @classmethod
    def outline(cls, blueprint: Blueprint) -> Prepared:
        model = blueprint.model
        names = blueprint.names
        structure = cls.limited(blueprint.structure, model)
        layer_weights = {layer.parameter for layer in structure.layers}
        state = model.state_dict()
        floats = list(names.unloaded)
        for key, tensor in state.items():
            is_saved = key not in model.all_tied_weights_keys or (cls.keeps_tied_copies and key in names.direct)
            if is_saved and key not in layer_weights:
                floats.append(names.direct.get(key, [TensorInfo(key, tensor.shape, tensor.dtype)])[0])
        total = sum(tensor.nbytes + header_bytes(tensor.key, len(tensor.shape)) for tensor in floats)
        for layer in structure.layers:
            name = names.stored_name(layer)
            total += cls.header_bytes(name)
            if f"{layer.fused_in}_bias" in state:  # a fused bias is stored as one tensor for each expert
                total += header_bytes(f"{name}.bias")
        return Prepared(model, structure, names, blueprint.config, total, cls.build)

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

    def requirements(self, layout: ModelLayout, model: QuantizedModel, loaders: Sequence[str]) -> Requirements:
        target = self.runtime(layout.runtime.name) or layout.runtime

        def loads(runtime: Runtime, ways: int = 1) -> bool:
            # A plan that was not made for a server may give different schemes to layers that a server fuses.
            if runtime.server and (not target.server or any(self.split_faults(model, ways))):
                return False
            # Transformers reads the scales of a KV cache for only some models, so the rehearsal must have shown that.
            if runtime.name == STOCK and self.rounds_cache and STOCK_LOADER not in loaders:
                return False
            return not any(runtime.misfits(layout.layers, ways))

        runtimes = [runtime.name for runtime in self.runtimes if runtime.name in (target.name, OWN) or loads(runtime)]
        # The rehearsal's small copy has only schemes that Transformers loads. The real plan may have others, so
        # Transformers is listed only if it loads the real plan too.
        ran = [loader for loader in loaders if loader != STOCK_LOADER or STOCK in runtimes]
        needs = super().requirements(layout, model, ran)
        needs["runtimes"] = runtimes
        if not target.server:
            return needs
        widths = {scheme.bits for scheme in layout.packed.values() if isinstance(scheme, Integer)}
        kernels = {"Marlin, or Machete and Humming on sm90": widths & {4, 8}, "Humming": widths - {4, 8}}
        heads = head_counts(layout.text_config)
        splits = sorted({*USUAL_SPLITS, layout.tensor_parallel})
        return needs | {
            "vllm_kernels": [name for name, used in kernels.items() if used],
            "gpus": self.gpus(),
            "vllm_version": _TESTED_VLLM,
            "tensor_parallel_sizes": [
                ways for ways in splits if not head_split_objection(*heads, ways=ways) and loads(target, ways)
            ],
        }


def take_parts(tensors: dict[str, LazyTensor], layer: str, names: Mapping[str, str]) -> dict[str, LazyTensor]:
    """Removes from `tensors` those of a layer's parts that it has. `names` maps each part to its name in the files."""
    keys = {part: f"{layer}.{stored}" for part, stored in names.items()}
    return {part: tensors.pop(key) for part, key in keys.items() if key in tensors}


def _in_bfloat16(config: Mapping[str, Any]) -> dict[str, Any]:
    changed = {**config, "dtype": "bfloat16"}
    if "torch_dtype" in config:
        changed["torch_dtype"] = "bfloat16"
    if isinstance(config.get("text_config"), dict):
        changed["text_config"] = _in_bfloat16(config["text_config"])
    return changed
