"""The entry point from `from_pretrained` to `quantize`."""

from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import register_quantizer

from hf_mixq.api.config import QUANT_METHOD, validated
from hf_mixq.api.opening import MaxMemory, preflight
from hf_mixq.api.quantize import quantize
from hf_mixq.hf.sources.loading import SourceLoader


@register_quantizer(QUANT_METHOD)
class MixedQuantizer(SourceLoader):
    def examine(self, empty: PreTrainedModel) -> None:
        self._leave_room = preflight(empty, validated(self.quantization_config))

    def adjust_max_memory(self, max_memory: MaxMemory) -> MaxMemory:
        return self._leave_room(max_memory)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        super()._process_model_after_weight_loading(model)
        return quantize(model, self.quantization_config, source=self.source)
