"""The entry point from `from_pretrained` to `quantize`."""

from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer, register_quantizer

from hf_mixq.config import QUANT_METHOD, validated
from hf_mixq.model.auto import refuse_encoder_decoder
from hf_mixq.model.key_mapping import original_conversions
from hf_mixq.pipeline.opening import MaxMemory, preflight
from hf_mixq.pipeline.quantize import quantize
from hf_mixq.sources.origin import refuse_quantized
from hf_mixq.sources.safetensors import SafetensorsSource


@register_quantizer(QUANT_METHOD)
class MixedQuantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        self._source = SafetensorsSource.of(kwargs.get("checkpoint_files"))
        refuse_quantized(self._source.origin.config, self._source.origin.name)
        refuse_encoder_decoder(self._source.origin.config, self._source.origin.name)
        self._model = model
        self._leave_room = preflight(model, validated(self.quantization_config))
        return model

    def update_weight_conversions(self, weight_conversions: list[Any], model: object = None) -> list[Any]:
        # Transformers 5.19 passes no model.
        with original_conversions() as were_lost:
            return get_model_conversion_mapping(self._model) if were_lost else weight_conversions

    def adjust_max_memory(self, max_memory: MaxMemory) -> MaxMemory:
        return self._leave_room(max_memory)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        return quantize(model, self.quantization_config, source=self._source)
