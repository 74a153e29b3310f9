"""GGUF, for llama.cpp. A float GGUF of the model gives the metadata, the names and every tensor that stays float."""

import math
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hf_mixq.formats.common.format import Format, Prepared
from hf_mixq.formats.common.layout import FORMAT_VERSION, Blueprint, ModelLayout
from hf_mixq.formats.common.serving import Beside, Use
from hf_mixq.formats.gguf.converter import Converter, convert
from hf_mixq.formats.gguf.files import LLAMA_CPP, VERSION_KEY, GgufModel, GgufTensor, Metadatum, write_model
from hf_mixq.formats.gguf.fp4 import scale_bytes, scale_tensors, without_unfit_layers
from hf_mixq.formats.gguf.metadata import without_local_paths
from hf_mixq.formats.gguf.naming import file_name, file_type, projector_name
from hf_mixq.formats.gguf.padding import Padding, live_weights, zero_padded
from hf_mixq.formats.gguf.placement import PART_BYTES, SPLIT_BYTES, Template
from hf_mixq.formats.gguf.presets import KERNEL_TIMES, Shapes
from hf_mixq.formats.gguf.programs import is_installed, lacks_type, run_briefly
from hf_mixq.formats.gguf.serving import in_llama_cpp, projector_memory, server_flags
from hf_mixq.formats.gguf.settings import SHORTEST_CONTEXT, ignored_window, require_followed
from hf_mixq.formats.gguf.spilling import FixedTensors, in_spilling_order
from hf_mixq.formats.gguf.tables import rounded_tables, to_nearest
from hf_mixq.formats.gguf.template import find_template, with_fixed_types
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.served_shape import ServedShape
from hf_mixq.hf.model.structure import ModelStructure, block_tables, is_other_sense, is_tower, with_all_tables
from hf_mixq.hf.sources.side_files import CARD
from hf_mixq.quant import Integer, Packed, QuantizedModel, Runtime, Scheme, SpecialCase
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.quant.types.ggml import SUPER_BLOCK
from hf_mixq.quant.types.ggml_fp4 import GGML_MXFP4, GGML_NVFP4, GgmlFp4
from hf_mixq.spec import MixqError, Target, note
from hf_mixq.utils import read_json

_WEIGHTS_AT_ONCE = 1 << 23
# These are used only on request: Q4_K and Q5_K are as good in fewer bytes, and the kernels for Q4_1 and Q5_1 keep sums
# in fp16 even on a CPU. Builds such as b9222 don't load Q2_0.
_ONLY_IF_NAMED = (GGML_TYPES["Q2_0"], GGML_TYPES["Q4_1"], GGML_TYPES["Q5_1"])
_LLAMA_CPP = Runtime(
    LLAMA_CPP, tuple(scheme for scheme in GGML_TYPES.values() if scheme not in _ONLY_IF_NAMED), _ONLY_IF_NAMED,
    holding_widths=(GGML_MXFP4, GGML_NVFP4),
    stacks_experts=True, packs_embedding=True, packs_subclasses=True, special_cases=tuple(SpecialCase),
    kernel_times=KERNEL_TIMES, to_go_smaller="", narrowest_embedding=GGML_TYPES["Q2_K"],
    fp16_sums=("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q4_K", "Q5_K", "IQ1_S"),  # on CUDA and Vulkan
    fp16_inputs=("IQ1_M",),  # CUDA has no batched kernel for it
)  # fmt: skip


@dataclass(frozen=True)
class GgufFormat(Format):
    template: Template
    stored_names: Mapping[str, str]  # of the layers that are packed
    projector: GgufModel | None

    name = library = "gguf"
    runtimes = (_LLAMA_CPP,)
    has_template = is_translated = True
    holds_towers = False
    tried = "This file"
    shard_bytes = PART_BYTES
    tags = ("gguf", LLAMA_CPP)
    usage = "gguf/usage.md.jinja"

    @classmethod
    def outline(cls, blueprint: Blueprint) -> Prepared:
        """Estimates the sizes without converting the model. Every tensor besides the layers is counted as fp32."""
        model = blueprint.model
        structure = _packable(blueprint)
        layer_keys = {layer.parameter for layer in structure.layers}
        counts = {key: parameter.numel() for key, parameter in model.named_parameters()}
        others = {key: 4 * count for key, count in counts.items() if not (key in layer_keys or is_other_sense(key))}
        tables = {f"{name}.weight": table.weight.shape for name, table in block_tables(structure, model).items()}
        others |= {key: GGML_TYPES["Q8_0"].packed_bytes(*shape) for key, shape in tables.items()}
        tokenizer_bytes = _tokenizer_bytes(blueprint.find_file("tokenizer.json"))
        other_bytes = sum(others.values()) + tokenizer_bytes
        shapes = Shapes.of_layers(structure, blueprint.text_config, other_bytes)
        counts |= {tensor.key: math.prod(tensor.shape) for tensor in blueprint.names.unloaded}
        tower_weights = sum(count for key, count in counts.items() if is_tower(key))
        memory = projector_memory(
            blueprint.config or model.config.to_dict(), GGML_TYPES["Q8_0"].packed_bytes(1, tower_weights)
        )
        prepared = Prepared(
            model, structure, blueprint.names, blueprint.config, other_bytes, cls.build, shapes.file_bytes,
            side_bytes=memory.without_card, tokenizer_bytes=tokenizer_bytes,
            overheads=partial(FixedTensors.of_parameters(others, blueprint).overheads, memory),
        )  # fmt: skip
        return _with_padding(prepared, Padding.of(structure, blueprint.text_config))

    @classmethod
    def beside_weights(cls, runtime: Runtime, shape: ServedShape, use: Use) -> Beside:
        return in_llama_cpp(shape, use)

    @classmethod
    def require_installed(cls, schemes: Collection[Scheme]) -> None:
        if GGML_TYPES["Q2_0"] in schemes and is_installed() and lacks_type("Q2_0"):
            raise MixqError(f"The {LLAMA_CPP} on the PATH can't load Q2_0. Upgrade it, or leave that type out.")

    @classmethod
    def exact_context(cls, text_config: Any) -> int | None:
        window = ignored_window(text_config)
        return window and window - window % SHORTEST_CONTEXT

    @classmethod
    def prepare(
        cls,
        model: FloatModel,
        base: Path | None,
        rounded: Collection[str] = (),
        target: Target | None = None,
        has_projector: bool = True,
    ) -> Prepared:
        origin = model.source.origin
        preset = target.preset if target else None
        counts_bytes = bool(target and target.counts_bytes)
        model = model.with_structure(_packable(Blueprint.of(model)))
        if (cls, base) not in model.known:
            model.known[cls, base] = find_template(model, base, rounded)
        template = with_fixed_types(model.known[cls, base], model.runner.model, preset)
        projector = _projector(model, base, counts_bytes) if has_projector else None
        layers = model.structure.block_layers
        unfit = sum(layer.weights for layer in layers if layer.columns % SUPER_BLOCK)
        if preset and not preset.endswith(("_0", "_1", "_NL")) and 2 * unfit > sum(layer.weights for layer in layers):
            note(
                f"Most of this model's rows are no multiple of {SUPER_BLOCK} long, which types under 4.5 bits and K "
                f"types need. So {preset} is larger than its name suggests, as llama-quantize's is."
            )

        padding = Padding.of(model.structure, model.runner.text_config)
        if padding and not padding.fits(template.model):
            padding = None
        padded_template = replace(template, model=padding.added_to_file(template.model)) if padding else template

        def build(layout: ModelLayout) -> GgufFormat:
            fields: dict[str, Any] = {
                "quant_method": cls.name,
                "weights_file": file_name(origin.name, layout.layers, preset),
                "server_flags": server_flags(origin.config if projector else {}),
                "hf_mixq": layout.provenance,
            }
            if projector:
                kind = max(projector.tensors.values(), key=lambda tensor: tensor.weights).type
                fields["projector_file"] = projector_name(origin.name, kind)
                fields["projector_bytes"] = projector.file_bytes
            is_padded = any(layer.dead_columns for layer in layout.layers)
            packed = layout.packed_as_stored
            stored_names = {name: stored for name, stored in layout.stored_names.items() if stored in packed}
            chosen = _with_float_layers(padded_template if is_padded else template, stored_names, model.runner.store)
            return cls(fields, chosen, stored_names, projector)

        memory = projector_memory(origin.config, projector.file_bytes if projector else 0)
        split_bytes = SPLIT_BYTES * len(template.model.tensors) if counts_bytes else 0  # saving may split the file
        prepared = Prepared(
            model.runner.model,
            template.structure,
            model.names,
            origin.config,
            template.other_bytes + split_bytes + scale_bytes(template.structure, template.placements),
            build,
            template.shapes.file_bytes,
            template.shapes.usual_time,
            template.tried_in,
            memory.without_card,
            overheads=partial(FixedTensors.of_template(template, Blueprint.of(model)).overheads, memory),
            rounded_tables=rounded_tables(template, model.runner.model),
        )
        return _with_padding(prepared, padding, padded_template.other_bytes - template.other_bytes)

    @classmethod
    def exact_scheme(cls, scheme: Scheme) -> Scheme | None:
        """Q4_0, Q5_0 and Q8_0 are symmetric, so they need one more bit to hold an asymmetric scheme exactly."""
        kinds = (GGML_TYPES[name] for name in ("Q4_0", "Q5_0", "Q8_0"))
        fitting = (kind for kind in kinds if kind.bits >= scheme.bits + (not scheme.sym))
        return next(fitting, None) if isinstance(scheme, Integer) and scheme.group_size % 32 == 0 else None

    @classmethod
    def side_files(cls, files: Mapping[str, bytes]) -> Mapping[str, bytes]:
        return {}  # the config and the tokenizer are in the metadata

    def size(self, model: QuantizedModel) -> tuple[int, int]:
        """Counts the metadata too, since the tokenizer is in the same file."""
        tensors = self._tensors(model)
        metadata_bytes = sum(datum.nbytes for datum in self.template.model.portable_metadata.values())
        return metadata_bytes + sum(tensor.nbytes for tensor in tensors), live_weights(self.template.model)

    def write(self, folder: Path, model: QuantizedModel, shard_bytes: int) -> None:
        import gguf

        path = folder / self.fields["weights_file"]
        template = self.template
        numbers = {
            "general.file_type": file_type(path.name, template.shapes, self.size(model)[0]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            VERSION_KEY: FORMAT_VERSION,
        }
        metadata = template.model.portable_metadata | {key: Metadatum.of(key, value) for key, value in numbers.items()}
        write_model(path, metadata, self._tensors(model), shard_bytes)
        first = min(folder.glob(f"{path.stem}*.gguf"))
        card = folder / CARD
        if first != path and card.exists():  # the file was split, so the card must name its first part
            card.write_text(card.read_text("utf-8").replace(path.name, first.name), "utf-8")
        if self.projector:
            tensors = list(self.projector.tensors.values())
            write_model(folder / self.fields["projector_file"], self.projector.metadata, tensors, PART_BYTES)
        if template.tried_in and is_installed():
            run_briefly(first)

    def _tensors(self, model: QuantizedModel) -> list[GgufTensor]:
        def blocks(tensor: GgufTensor, scheme: Scheme) -> Iterator[NDArray[np.uint8]]:
            placements = self.template.placements[tensor.name]
            for placement in placements:
                layers = [model.layers[self.stored_names[name]].packed() for name in placement.layers]
                if isinstance(scheme, GgmlFp4):
                    matrix = placement.arrange([scheme.blocks(layer.matrix()) for layer in layers], scheme.file_block)
                else:
                    matrix = placement.arrange([layer.codes for layer in layers], scheme.block)
                yield zero_padded(matrix.numpy(), tensor.shape[-2:], tensor.packed_bytes(scheme) // len(placements))

        tensors = []
        for name, tensor in self.template.model.tensors.items():
            layers = self.template.layers_of(name)
            stored = self.stored_names.get(layers[0]) if layers else None
            scheme = model.layers[stored].scheme if stored else self.template.fixed.get(name)
            if scheme:
                pieces = partial(blocks if stored else _rounded, tensor, scheme)
                nbytes = tensor.packed_bytes(scheme)
                tensor = replace(
                    tensor, type=str(scheme), nbytes=nbytes, read=partial(_joined, pieces, tensor.shape), pieces=pieces
                )
            tensors.append(tensor)
            if stored:
                tensors += scale_tensors(name, [model.layers[self.stored_names[layer]] for layer in layers])
        return in_spilling_order(tensors, self.template.structure.depth)


def _packable(blueprint: Blueprint) -> ModelStructure:
    """Returns the structure with all the layers that a GGUF can pack. Refuses settings that llama.cpp would ignore."""
    require_followed(blueprint.text_config, predicts_tokens=blueprint.structure.predicts_tokens)
    structure = with_all_tables(blueprint.structure, blueprint.model)
    return without_unfit_layers(structure, blueprint.text_config.model_type)


def _with_padding(prepared: Prepared, padding: Padding | None, added_bytes: int = 0) -> Prepared:
    if padding is None:
        return prepared
    structure = padding.added_to_layers(prepared.structure)
    return replace(
        prepared, padded=replace(prepared, structure=structure, other_bytes=prepared.other_bytes + added_bytes)
    )


def _tokenizer_bytes(path: str | None) -> int:
    """GGUF stores each token and merge as a string with an 8-byte length. A token also has a 4-byte type."""
    table = read_json(Path(path)).get("model", {}) if path else {}
    merges = (merge if isinstance(merge, str) else " ".join(merge) for merge in table.get("merges", ()))
    tokens = (token if isinstance(token, str) else token[0] for token in table.get("vocab", ()))
    return sum(12 + len(token.encode()) for token in tokens) + sum(8 + len(merge.encode()) for merge in merges)


def _projector(model: FloatModel, base: Path | None, is_packed: bool) -> GgufModel | None:
    if not any(map(is_tower, model.source.tensors)):
        return None
    converter = Converter(base if base and base.is_dir() else None)
    path = model.group.on_main(partial(convert, model, converter, True, is_packed))
    return without_local_paths(GgufModel.open(path), is_public=bool(model.source.origin.repo_id))


def _with_float_layers(template: Template, packed: Container[str], store: ActivationCache) -> Template:
    """Copies the tensors that stay float and that no file has, since the model may change before it is saved."""
    tensors = dict(template.model.tensors)
    for name in template.omitted:
        if not any(layer in packed for layer in template.layers_of(name)[:1]):
            kept = store.put(torch.from_numpy(tensors[name].read()))
            tensors[name] = replace(tensors[name], read=lambda get=kept.get: get().numpy())  # type: ignore[misc]
    return replace(template, model=replace(template.model, tensors=tensors))


def _joined(pieces: Callable[[], Iterator[NDArray[np.uint8]]], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    return np.concatenate(list(pieces())).reshape(*shape[:-1], -1)


def _rounded(tensor: GgufTensor, scheme: Scheme) -> Iterator[NDArray[np.uint8]]:
    """Rounds a tensor to nearest and packs it, one expert or head at a time, or else some rows at a time."""
    step = max(_WEIGHTS_AT_ONCE // tensor.shape[-1], 1)
    rows = [slice(start, start + step) for start in range(0, tensor.shape[0], step)]
    for index in tensor.matrices if len(tensor.shape) == 3 else rows:
        yield Packed.of(to_nearest(tensor.values(index), scheme)).codes.numpy()
