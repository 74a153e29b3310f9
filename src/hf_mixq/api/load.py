"""Opens saved checkpoints with hf-mixq's own packed modules."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.utils import GENERATION_CONFIG_NAME, cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_mixq.formats import find_checkpoint, format_of, open_checkpoint, open_safetensors
from hf_mixq.formats.common.checkpoint import ForeignFormat
from hf_mixq.formats.common.mtp import is_mtp
from hf_mixq.hf.internals import (
    LoadingCall,
    ignore_unexpected,
    optional_file,
    original_conversions,
    record_conversions,
    skip_initialization,
)
from hf_mixq.hf.model.auto import HUB_OPTIONS, auto_class, empty_model, explained, hub_options, open_model, read_config
from hf_mixq.hf.model.dense import is_dense, weight_shape
from hf_mixq.hf.model.key_mapping import map_keys, renamer
from hf_mixq.hf.model.replace import dequantize, install, share_table, unfuse_experts
from hf_mixq.hf.model.structure import is_tower, outline
from hf_mixq.hf.nn.kv_cache import SCALES, attention_modules, round_cache
from hf_mixq.hf.nn.qlinear import PackedLinear, PackedMatrix
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.folders import HubAccess
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.hf.trial import Behaviour, Loader, loaded_behaviour
from hf_mixq.hf.versions import EmptyWeights, Quantizer
from hf_mixq.publish.save import SaveState, attach, detach
from hf_mixq.quant import MIXTRAL_PROJECTIONS, Packed, QuantizedLayer, expert_part, portable_name
from hf_mixq.spec import OWN, MixqError, listing, role_of
from hf_mixq.utils import LazyTensor, StoredTensor, weight_files
from hf_mixq.utils.shards import indexed_files


class PackedConfig(QuantizationConfigMixin):
    """Holds a saved `quantization_config` as it is, and routes `from_pretrained` to `PackedLoader`."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields, quant_method=OWN)


@dataclass(frozen=True)
class Outcome:
    state: SaveState
    summary: dict[str, Any]
    seconds: Mapping[str, float]


class PackedLoader(Quantizer):
    requires_calibration = True  # Transformers' word for "only loads checkpoints that are quantized already"
    is_trainable = True  # with adapters
    unfused = False  # whether the loaded files hold each expert separately
    outcome: Outcome  # set only for a model that was quantized in this process

    def is_serializable(self) -> bool:
        return True

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        dequantize(model)
        if self.unfused:  # the rules that loaded separate experts would not save fused ones, so the usual ones apply
            record_conversions(model, None)
        self.remove_quantization_config(model)
        detach(model)
        vars(model.config).pop("transformers_weights", None)
        model.config.dtype = dtype or model.dtype
        return model.to(dtype) if dtype else model

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        # This is the only hook that sees the config before the weight files are looked for.
        format_of({"quantization_config": self.quantization_config.to_dict()}, "This checkpoint")
        name = getattr(self.quantization_config, "weights_file", None)
        if name:
            config.transformers_weights = Path(name).name
        return config

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        files = kwargs.get("checkpoint_files") or weight_files(Path(self.quantization_config.translated_from))
        source = FileSource.of(files, HubAccess.of(LoadingCall().hub))
        self.origin = origin = source.origin
        self.format = format = format_of(origin.config, origin.name)
        quantized = format.read(origin.config, {key: LazyTensor.of(tensor) for key, tensor in source.tensors.items()})
        self.tensors = source.tensors
        if format.is_translated:
            self.tensors = {
                key: StoredTensor(key, tensor.shape, tensor.dtype, Path(files[0]), tensor.read)
                for key, tensor in quantized.tensors.items()
            }
        self.structure = outline(model, needs_head=False)
        self.unfused = any(expert_part(key.rpartition(".")[0]) for key in self.tensors)
        if self.unfused:
            unfuse_experts(model)
        self._install_empty_layers(model, quantized.layers)
        if format.rounds_cache:
            _add_cache_scales(model, quantized.floats)
        for module in model.modules():
            # Transformers must still initialize a packed layer's parent module, or the parent's computed buffers stay
            # unset. The initializer may read a child's `weight`, so a packed layer gets an empty `weight` on the meta
            # device until loading ends.
            if isinstance(module, PackedLinear):
                vars(module).update(weight=torch.empty(module.rows, module.columns, device="meta"))
            if isinstance(module, PackedMatrix):
                skip_initialization(module)
        ignore_unexpected(model, r"\.g_idx$")
        self.empty_weights = EmptyWeights(model)
        return model

    def _install_empty_layers(self, model: PreTrainedModel, stored: Mapping[str, QuantizedLayer]) -> None:
        """Puts a packed module without values in the place of each layer that the files hold packed."""
        structure = self.structure
        rename = renamer(model, converts=False)
        ends = (structure.embedding, structure.head)
        lists = tuple(f"{name}." for name in structure.block_lists)
        packable = {
            portable_name(name): name
            for name, module in model.named_modules()
            if name in ends or name.endswith(".embed_tokens_per_layer") or (is_dense(module) and name.startswith(lists))
        }
        renamed = {name: rename(f"{name}.weight")[0].removesuffix(".weight") for name in stored}
        located = {}
        for name in stored:
            loaded = packable.get(portable_name(renamed[name])) or packable.get(portable_name(name))
            if loaded:
                located[name] = loaded
        self.unloaded = {name: layer for name, layer in stored.items() if name not in located}
        self._require_spare(self.unloaded)
        self.renamings = []
        packed = {}
        for name, loaded in located.items():
            layer = stored[name]
            size = weight_shape(model.get_submodule(loaded))
            shapes = {} if layer.scheme.is_float else layer.packing.shapes(layer.scheme, *size)
            parts = {part: torch.empty(shape, dtype=dtype, device="meta") for part, (shape, dtype) in shapes.items()}
            if not parts or any(key not in layer.parts or layer.parts[key].shape != parts[key].shape for key in parts):
                raise MixqError(
                    f"{self.origin.name}: the tensors of {name} don't fit its config. Run `hf-mixq check` on it."
                )
            packed[loaded] = Packed(parts, layer.scheme, layer.packing)
            # Some of Transformers' rules for renaming stored tensors match only names that end in `weight`. They miss a
            # packed layer's tensors, such as `scales`, so each such layer gets a rule for all its tensors.
            scales = f"{name}.scales"
            if renamed[name] == loaded != name and rename(scales)[0] == scales and not name.endswith(f".{loaded}"):
                self.renamings.append(WeightRenaming(rf"^{re.escape(name)}\.", f"{loaded}."))
        install(model, structure, packed)

    def _require_spare(self, unloaded: Iterable[str]) -> None:
        """Refuses the packed layers that have no place in the model, unless it may rightly lack them.

        `AutoModel` has no head, a language model that is opened alone has no towers, and Transformers builds no blocks
        for multi-token prediction (MTP).
        """
        structure = self.structure
        provenance = self.format.provenance
        has_towers = any(map(is_tower, structure.modules))
        may_have_mtp = provenance.get("packs_mtp", not provenance)

        def is_spare(name: str) -> bool:
            return (
                (not structure.head and role_of(name) == "lm_head")
                or (not has_towers and is_tower(name))
                or (may_have_mtp and is_mtp(name, structure.depth))
            )

        foreign = [name for name in unloaded if not is_spare(name)]
        if foreign:
            raise ForeignFormat(
                f"hf-mixq can't open {self.origin.name}: it packs {listing(foreign, 3)}. Load it with its own tool."
            )

    def update_weight_conversions(self, weight_conversions: list[Any], model: object = None) -> list[Any]:
        if not self.unfused:
            return weight_conversions + self.renamings
        fusing = [
            step
            for step in weight_conversions
            if isinstance(step, WeightConverter) and "experts" in step.source_patterns[0]
        ]
        renamed = [
            WeightRenaming(rf"(\.experts\.\d+)\.{old}\.", rf"\1.{new}.") for new, old in MIXTRAL_PROJECTIONS.items()
        ]
        return [step for step in weight_conversions if step not in fusing] + renamed + self.renamings

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        for module in model.modules():
            if isinstance(module, PackedLinear):
                del vars(module)["weight"]
        self.empty_weights.require_shapes(model, self.origin.name)
        self.empty_weights.cast(model)
        names = map_keys(model, self.tensors)
        missing = names.absent(model)
        if missing:
            raise MixqError(f"{self.origin.name} lacks {listing(missing, 3)}. Copy or download it again.")
        share_table(model, self.structure)
        attach(model, SaveState(self.origin, names, {}, self.format, {}, unloaded_layers=self.unloaded))
        return model


def _add_cache_scales(model: PreTrainedModel, floats: Mapping[str, LazyTensor]) -> None:
    """Gives each attention module a place for its KV cache's scales, if the files hold those."""
    rename = renamer(model, converts=False)
    loaded = {rename(key)[0]: tensor for key, tensor in floats.items()}
    for name, attention in attention_modules(model).items():
        scales = [loaded[key] for key in (f"{name}.{scale}" for scale in SCALES) if key in loaded]
        if len(scales) == len(SCALES):
            round_cache(attention, *(torch.empty(scale.shape, dtype=scale.dtype, device="meta") for scale in scales))


def open_packed(name: str | Path, opener: Callable[..., Any], **options: Any) -> Any:
    """Opens a checkpoint with our packed modules. `opener` is `from_pretrained` for `name`, and `options` go to it."""
    config = read_config(name, **options)
    stored = format_of(config.to_dict(), name)
    config.quantization_config = {**stored.fields, "quant_method": OWN}
    if stored.unreadable:
        raise ForeignFormat(f"hf-mixq can't open {name}: {stored.unreadable}. Load it with its own tool.")
    if not stored.is_translated:
        return opener(config=config, **options)

    # This format's files have other tensor names or layouts than our modules. Transformers would read them as they are,
    # so we convert the tensors first and pass them as a `state_dict`.
    folder = _downloaded(name, hub_options(options))
    tensors = {key: tensor.read() for key, tensor in open_checkpoint(folder).model.tensors.items()}
    for key in ("quantization", "transformers_weights"):
        vars(config).pop(key, None)
    config.quantization_config["translated_from"] = str(folder)
    kind = type(empty_model(copy.deepcopy(config), bool(options.get("trust_remote_code")), auto_class(config)))
    options = {key: value for key, value in options.items() if key not in HUB_OPTIONS}
    if (folder / GENERATION_CONFIG_NAME).exists() and kind.can_generate():
        options.setdefault("generation_config", GenerationConfig.from_pretrained(folder))
    with original_conversions():
        return kind.from_pretrained(None, config=config, state_dict=tensors, **{"use_kernels": False, **options})


def _trial(folder: Path, opener: Any, must_generate: bool, **options: Any) -> Behaviour:
    load = partial(open_packed, folder, partial(opener.from_pretrained, folder), dtype=torch.float32, **options)
    return loaded_behaviour(load, must_generate)


OUR_LOADER = Loader("hf_mixq.load", OWN, _trial)


def _downloaded(name: str | Path, hub: Mapping[str, Any]) -> Path:
    index = optional_file(name, "model.safetensors.index.json", **hub)
    shards = [path.name for path in indexed_files(Path(index))] if index else ["model.safetensors"]
    for file in (*shards, GENERATION_CONFIG_NAME):
        optional_file(name, file, **hub)
    return Path(cached_file(name, CONFIG, **hub)).parent


def load(checkpoint: str | os.PathLike[str], **options: Any) -> PreTrainedModel:
    """Open an auto-round, GPTQ, compressed-tensors, MLX or native checkpoint with hf-mixq's fast modules.

    Args:
        checkpoint: A folder or a Hub id.
        **options: For `from_pretrained`. On a CPU the float parts default to fp32, which it runs best.
            Kernels are fetched from the Hub only with `use_kernels=True`.

    Returns:
        The model, with its layers packed.

    Raises:
        MixqError: The checkpoint is damaged, not quantized, or in a format that only its own tool reads.

    Example:
        >>> model = hf_mixq.load("quantized", device_map="auto")
    """
    name = os.fspath(checkpoint)
    if find_checkpoint(Path(name)):
        open_safetensors(Path(name))  # refuses a checkpoint of another kind
    on_cpu = options.get("device_map", "cpu") in ("cpu", None) or not torch.accelerator.is_available()
    with explained(name):
        return open_packed(name, partial(open_model, name), **{"dtype": torch.float32 if on_cpu else "auto", **options})
