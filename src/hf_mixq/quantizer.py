"""The entry point from `from_pretrained` to the pipeline."""

from typing import Any

import torch
from transformers import AutoRoundConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from hf_mixq.allocation.plan_io import load_map
from hf_mixq.checkpoint.load import PackedConfig
from hf_mixq.checkpoint.save import attach
from hf_mixq.config import QUANT_METHOD, MixedQuantConfig, rules_of
from hf_mixq.model.key_mapping import KeyMapping, restore_expert_conversions
from hf_mixq.model.memory import working_bytes
from hf_mixq.model.offload import free_bytes
from hf_mixq.model.source import Source, refuse_quantized
from hf_mixq.model.structure import find_structure
from hf_mixq.pipeline.context import pose_problem
from hf_mixq.pipeline.quantize import Outcome, quantize


@register_quantizer(QUANT_METHOD)
class MixedQuantizer(HfQuantizer):
    quantization_config: MixedQuantConfig
    is_trainable = False
    outcome: Outcome

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        config = self.quantization_config
        self.source = Source.of(kwargs.get("checkpoint_files"))
        refuse_quantized(self.source.config, self.source.name)
        restore_expert_conversions(model.config.model_type)
        structure = find_structure(model)
        # Loading can take many minutes, so what the architecture alone can refuse is refused first.
        problem = pose_problem(model, structure, KeyMapping({}, {}, []), rules_of(config))
        if config.target_bpw:
            problem.budget_for_bpw(config.target_bpw)
        if config.plan:
            load_map(config.plan)
        text = model.config.get_text_config()
        self._reserves = {size: working_bytes(structure, text, config.seq_len, size) for size in (2, 4)}
        self._itemsize = max(model.dtype.itemsize, 2)
        return model

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        """Keep room for the work on each GPU, or on the CPU if it does the computing."""
        gpus = sorted(device for device in max_memory if isinstance(device, int))
        if not gpus:
            return max_memory | {"cpu": max(int(max_memory.get("cpu", 0)) - self._reserves[4], 1)}
        adjusted = dict(max_memory)
        for gpu in gpus:
            # A balanced map has already cut all but the last GPU to their share, which may leave room enough.
            room = max_memory[gpu] if gpu == gpus[-1] else free_bytes(torch.device("cuda", gpu))
            adjusted[gpu] = max(min(int(max_memory[gpu]), int(room) - self._reserves[min(self._itemsize, 4)]), 0)
        return adjusted

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        config = self.quantization_config
        if config._measures_only:
            return model
        self.outcome = quantize(model, config, self.source)
        state = self.outcome.state
        kind = PackedConfig if state.is_native else AutoRoundConfig
        model.config.quantization_config = kind(**state.config["quantization_config"])
        attach(model, state)
        if not config._keeps_resume_state:
            self.outcome.clear_resume_state()
        return model
