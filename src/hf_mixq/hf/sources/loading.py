"""Opens any source as a float model, from within `from_pretrained` or by calling it."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_mixq.hf.internals import LoadingCall, original_conversions, prefer_given_configs, skip_hub_kernels
from hf_mixq.hf.model.auto import explained, has_file, hub_options, open_model, read_config, refuse_encoder_decoder
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.adapter import ADAPTER_CONFIG, Adapter, Merge
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.folders import HubAccess
from hf_mixq.hf.sources.origin import Origin, WeightSource, coding_of
from hf_mixq.hf.sources.side_files import GENERATION
from hf_mixq.hf.sources.streaming import Streaming, experts_on_disk
from hf_mixq.hf.versions import EmptyWeights

_METHOD = "mixq-source"


@register_quantization_config(_METHOD)
class SourceConfig(QuantizationConfigMixin):
    def __init__(self, adapter: Adapter | None = None, quant_method: str = _METHOD) -> None:
        self.adapter = adapter
        self.quant_method = quant_method

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer(_METHOD)
class SourceLoader(HfQuantizer):
    """Hooks into `from_pretrained` as a quantizer, but quantizes nothing. It leaves a float model and its `source`."""

    is_trainable = False
    source: WeightSource
    _empty: PreTrainedModel | None = None  # the model, while its weights are being loaded

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs | {"pre_quantized": False})

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if dtype is not None and dtype.itemsize == 1 else dtype

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        self._merge = None
        call = LoadingCall()
        self.source = files = FileSource.of(kwargs.get("checkpoint_files"), HubAccess.of(call.hub)).decoded()
        refuse_encoder_decoder(files.origin.config, files.origin.name)
        self._has_own_generation_config = call.has_generation_config
        adapter = getattr(self.quantization_config, "adapter", None)
        if adapter:
            self._merge = Merge(adapter, model, files.origin.config)
        elif call.adapter:
            self._merge = Merge(Adapter.at(call.adapter, **hub_options(call.hub)), model, files.origin.config)
            call.skip_adapter(model)
        elif not call.shows_adapters:
            call.refuse_adapter(model)
        self.examine(model)
        skip_hub_kernels(model)
        self._empty = model
        self._empty_weights = EmptyWeights(model)
        self._streaming = Streaming(model, files.tensors) if files.coding else None
        self.validate_environment(device_map=kwargs.get("device_map"))
        return model

    def validate_environment(self, *args: Any, device_map: object = None, **kwargs: Any) -> None:
        """Transformers calls this once more when it has worked a device map out, just before it loads the weights."""
        on_disk = self._empty is not None and not self._streaming and experts_on_disk(self._empty, device_map)
        if on_disk:
            assert isinstance(self.source, FileSource)
            self._streaming = Streaming(self._empty, self.source.tensors, on_disk)

    def examine(self, empty: PreTrainedModel) -> None:
        """Lets a subclass inspect the whole architecture, before any weight is loaded."""

    def update_weight_conversions(self, weight_conversions: list[Any], model: object = None) -> list[Any]:
        with original_conversions() as were_lost:
            return get_model_conversion_mapping(self._empty) if were_lost else weight_conversions

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        self._empty = None
        self._empty_weights.require_shapes(model, self.source.origin.name)
        if self._streaming:
            self._streaming.attach()
            vars(model.config.get_text_config()).pop("quantization_config", None)
        if self._merge:
            self.source = self._merge.into(model, self.source)
        if model.can_generate() and not self._has_own_generation_config:
            _follow_generation_config(model, self.source.origin)
        return model


def _follow_generation_config(model: PreTrainedModel, origin: Origin) -> None:
    """Gives the model the generation config from the side files, if that is not the one that Transformers read.

    Transformers reads the base's file, not an adapter's, and ignores one that is not plain UTF-8.
    """
    stored = origin.place and origin.place.read(GENERATION)
    intended = origin.side_files.get(GENERATION)
    if intended not in (None, stored):
        with explained(f"{GENERATION} of {origin.name}", TypeError):
            model.generation_config = GenerationConfig.from_dict(json.loads(intended))


prefer_given_configs("mixq")


def base_of(name: str, **options: Any) -> tuple[Adapter | None, str, dict[str, Any]]:
    """Returns (adapter, base model's name, options for opening the base model) for the adapter at `name`.

    If `name` is a model and not an adapter, returns (None, name, options).
    """
    hub = hub_options(options)
    if has_file(name, "config.json", **hub) or not has_file(name, ADAPTER_CONFIG, **hub):
        return None, name, options
    adapter = Adapter.at(name, **hub)
    options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    return adapter, adapter.base, options | {"revision": adapter.settings.get("revision") or "main"}


def open_source(name: str, task: Task | None = None, **options: Any) -> tuple[PreTrainedModel, WeightSource]:
    """Loads a model or an adapter as a float model, with its weights' source. `options` go to `from_pretrained`."""
    adapter, name, options = base_of(name, **options)
    coding_of(read_config(name, **options).to_dict(), name)
    with explained(name):
        # Reading the headers first makes our error name a damaged file, which Transformers' own errors don't.
        if Path(name).is_dir():
            FileSource.find(Origin.of(Path(name, options.get("subfolder") or "")), options.get("variant"))
        task = task or (adapter.task if adapter else None)
        model = open_model(name, task=task, quantization_config=SourceConfig(adapter), **options)
    source = model.hf_quantizer.source
    return as_float(model), source


def as_float(model: PreTrainedModel) -> PreTrainedModel:
    """Removes the attributes that mark a model as quantized, after a quantizer that left its weights float."""
    for module in (model.config, *model.modules()):
        for attribute in ("hf_quantizer", "quantization_config", "quantization_method", "is_quantized"):
            vars(module).pop(attribute, None)
    return model
