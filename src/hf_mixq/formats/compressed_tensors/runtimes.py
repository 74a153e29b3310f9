"""What each runtime loads in the compressed-tensors format."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_mixq.formats.common.layout import expert_names
from hf_mixq.formats.common.runtimes import MARLIN, OWN_MODULES, TRANSFORMERS, VLLM, VLLM_CPU, Server, splits_inputs
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Integer, Layer, Runtime, Scheme, SpecialCase
from hf_mixq.quant.activations import FP8_BLOCK
from hf_mixq.quant.layer import TOWER
from hf_mixq.quant.types.tensor_core import TYPES, TensorCoreType
from hf_mixq.spec.names import TENSOR_CORE_TYPES

# vLLM can load a packed embedding for these model types only. The others don't pass the quantization config to their
# embedding.
_PACK_EMBEDDINGS = (
    "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "granite", "deepseek_v2", "deepseek_v3", "gemma3_text",
    "gemma4_text", "qwen2_5_vl_text", "qwen3_vl_text",
)  # fmt: skip
PACK_TOWERS = (
    "gemma3",
    "gemma4",
    "idefics3",
    "smolvlm",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "qwen3_5_moe",
)


@dataclass(frozen=True)
class LeanInteger(Integer):
    """An integer type with this format's sizes: a symmetric layer stores no zero points, and a shape takes 16 bytes."""

    def packed_bytes(self, rows: int, columns: int) -> int:
        codes_and_scales = rows * columns * self.bits // 8 + 2 * (columns // self.group_size) * rows
        return 16 + (codes_and_scales if self.sym else super().packed_bytes(rows, columns))


@dataclass(frozen=True)
class _Reader(Runtime):
    """Adds this format's rules for FP8, INT8 and FP4 to a runtime."""

    expert_types: tuple[str, ...] = ()  # the tensor-core types that it runs in routed experts

    def objection(self, layer: Layer, scheme: Scheme, tensor_parallel: int = 1) -> str | None:
        objection = super().objection(layer, scheme, tensor_parallel)
        if objection or not isinstance(scheme, TensorCoreType):
            return objection
        if layer.role in ("embedding", "lm_head", TOWER):
            return f"layers outside the blocks take integers only, not {scheme}"
        if layer.expert and scheme.name not in self.expert_types:
            return f"{self.name} runs no {scheme} experts"
        # FP8_BLOCK has a scale for each square block of weights, and a fused matrix has a single grid of such blocks.
        # So the rows of each part, and of each rank's share, must fill whole blocks.
        is_joined = layer.expert or any(layer.own_name in parts[:-1] for parts in self.fused.values())
        ways = 1 if layer.role == "mla.a" or splits_inputs(layer) else tensor_parallel
        if self.server and scheme.name == "FP8_BLOCK" and (is_joined or ways > 1) and layer.rows % (ways * FP8_BLOCK):
            split = f", split {ways} ways," if ways > 1 else ""
            return f"its {layer.rows} rows{split} do not fill blocks of {FP8_BLOCK}"
        return None


@dataclass(frozen=True)
class _Server(_Reader, Server): ...


def _reader(runtime: Runtime, types: tuple[str, ...], **changes: Any) -> Runtime:
    """Adapts `runtime` to this format. `types` are the tensor-core types that it runs."""
    rare = (LeanInteger(int(width.bits)) for width in runtime.rare_widths)
    limits: dict[str, Any] = {
        "widths": tuple(LeanInteger(int(width.bits)) for width in runtime.widths),
        "rare_widths": (*rare, *(scheme for scheme in TYPES if scheme.name in types)),
        "special_cases": (SpecialCase.NO_LINEAR,),
    }
    kind = _Server if runtime.server else _Reader
    return kind(**vars(runtime) | limits | changes)


READERS = (
    _reader(VLLM, TENSOR_CORE_TYPES, expert_types=TENSOR_CORE_TYPES, widest_asymmetric=8, embedding_bits=(2, 4, 8)),
    _reader(MARLIN, (), widest_asymmetric=4, asymmetric_experts=False),
    # W8A8 is left out: on a CPU without VNNI instructions, its sums of products saturate.
    _reader(VLLM_CPU, ("FP8",), widest_asymmetric=4),
    # Transformers unpacks all experts by one scheme, and ignores their zero points, global scales and FP8 blocks.
    _reader(
        TRANSFORMERS, TENSOR_CORE_TYPES, expert_types=("FP8",), widest_asymmetric=8, uniform_experts=True,
        needs_packed_experts=True, asymmetric_experts=False,
        special_cases=(SpecialCase.JOINED, SpecialCase.ENCODER, SpecialCase.FLOAT_HEAD),
    ),
    replace(OWN_MODULES, rare_widths=(*OWN_MODULES.rare_widths, *TYPES)),
)  # fmt: skip

# These come from vLLM's source. "With weights only" means that the activations stay in 16 bits, so the KL there is no
# higher than the one that we measure.
GPUS = {
    "FP8": "natively on sm89 and later (RTX 40, L40S, H100, Blackwell); with weights only from sm75 (T4, A100)",
    "FP8_BLOCK": "natively on sm90 and later (H100, Blackwell); with weights only from sm75 (T4, A100)",
    "W8A8": "natively on sm75 to sm90 (T4, A100, H100), and not on Blackwell",
    "NVFP4": "natively on sm100 and later (Blackwell); with weights only from sm75 (T4, A100, H100)",
    "NVFP4A16": "with weights only, on sm75 and later (T4, A100, H100, Blackwell)",
    "MXFP4": "natively on sm100 and later (Blackwell); with weights only from sm80 (A100, H100)",
}


def packs_embeddings(model: PreTrainedModel) -> bool:
    return model.config.get_text_config().model_type in _PACK_EMBEDDINGS


def with_limits(structure: ModelStructure, model: PreTrainedModel) -> ModelStructure:
    are_fused = expert_names(model, structure) is None
    kind = model.config.model_type

    def limited(layer: Layer) -> Layer:
        is_tied = structure.tied and layer.name == structure.embedding
        if layer.role == "embedding" and (is_tied or not packs_embeddings(model)):
            which = "embedding that is tied to the head" if is_tied else f"embedding of a {kind} model"
            return replace(layer, float_reason=f"no loader of this format takes a packed {which}")
        is_other = are_fused if layer.fused_in else type(model.get_submodule(layer.name)) is Conv1D
        return replace(layer, special_case=layer.special_case or SpecialCase.NO_LINEAR) if is_other else layer

    return structure.map(limited)
