"""What each runtime loads in the compressed-tensors format."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_mixq.formats.common.layout import expert_names
from hf_mixq.formats.common.runtimes import MARLIN, OWN_MODULES, TRANSFORMERS, VLLM, VLLM_CPU
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Integer, Layer, Runtime, SpecialCase

# vLLM's other models never show their embedding the quantization config.
_PACK_EMBEDDINGS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "granite", "deepseek_v2", "deepseek_v3")


@dataclass(frozen=True)
class LeanInteger(Integer):
    """Integers at this format's cost: no zero points if it is symmetric, and 16 bytes for the shape."""

    def packed_bytes(self, rows: int, columns: int) -> int:
        codes_and_scales = rows * columns * self.bits // 8 + 2 * (columns // self.group_size) * rows
        return 16 + (codes_and_scales if self.sym else super().packed_bytes(rows, columns))


def _lean(runtime: Runtime, **changes: Any) -> Runtime:
    widths, rare = (tuple(LeanInteger(int(one.bits)) for one in own) for own in (runtime.widths, runtime.rare_widths))
    return replace(replace(runtime, widths=widths, rare_widths=rare, special_cases=(SpecialCase.NO_LINEAR,)), **changes)


READERS = (
    _lean(VLLM, widest_asymmetric=8, embedding_bits=(2, 4, 8)),
    _lean(MARLIN, widest_asymmetric=4, asymmetric_experts=False),
    _lean(VLLM_CPU, widest_asymmetric=4),
    # Transformers unpacks all experts by one scheme, and without their zero points.
    _lean(
        TRANSFORMERS, widest_asymmetric=8, uniform_experts=True, needs_packed_experts=True, asymmetric_experts=False,
        special_cases=(SpecialCase.ENCODER, SpecialCase.FLOAT_HEAD),
    ),
    OWN_MODULES,
)  # fmt: skip


def with_limits(structure: ModelStructure, model: PreTrainedModel) -> ModelStructure:
    are_fused, kind = expert_names(model, structure) is None, model.config.model_type

    def limited(layer: Layer) -> Layer:
        if layer.role == "embedding" and (structure.tied or kind not in _PACK_EMBEDDINGS):
            which = "embedding that is tied to the head" if structure.tied else f"embedding of a {kind} model"
            return replace(layer, float_reason=f"no loader of this format takes a packed {which}")
        is_other = are_fused if layer.fused_in else type(model.get_submodule(layer.name)) is Conv1D
        return replace(layer, special_case=layer.special_case or SpecialCase.NO_LINEAR) if is_other else layer

    return replace(structure, layers=tuple(map(limited, structure.layers)))
