"""What an architecture means for vLLM's and Transformers' loaders."""

from collections.abc import Mapping
from dataclasses import replace

from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_mixq.quant.layer import MIXTRAL_PROJECTIONS, Layer, SpecialCase
from hf_mixq.formats.common.runtimes import COMPRESSED_TENSORS
from hf_mixq.hf.model.key_mapping import renamer
from hf_mixq.hf.model.structure import ModelStructure

# vLLM's other models never show their embedding the quantization config.
_PACK_EMBEDDINGS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "granite", "deepseek_v2", "deepseek_v3")
# Nor do these show it to their head, in vLLM 0.32 or 0.36.
_FLOAT_HEADS = """
bloom deepseek_v4 dory ergo falcon_h1 falcon_mamba gpt_oss inkling2 jamba mamba mamba2 opt plamo3 qwen3_next qwen4_exp
qwen4_exp_text step3_text zamba2 zaya
"""


def expert_names(model: PreTrainedModel, structure: ModelStructure) -> Mapping[str, str] | None:
    """Transformers' names for a single expert's projections where they are not ours; None if it reads no single one."""
    if (layer := next((one for one in structure.layers if one.expert and one.fused_in), None)) is None:
        return {}
    rename = renamer(model)
    for names in ({}, MIXTRAL_PROJECTIONS):
        if rename(f"{layer.expert_group}.0.{names.get('down_proj', 'down_proj')}.weight")[1]:
            return names
    return None


def with_limits(structure: ModelStructure, model: PreTrainedModel, format: str) -> ModelStructure:
    if model.config.model_type in _FLOAT_HEADS.split():
        head = {structure.head: SpecialCase.FLOAT_HEAD}
        layers = (replace(layer, special_case=layer.special_case or head.get(layer.name)) for layer in structure.layers)
        structure = replace(structure, layers=tuple(layers))
    if format != COMPRESSED_TENSORS:
        return structure
    are_fused, kind = expert_names(model, structure) is None, model.config.model_type

    def limited(layer: Layer) -> Layer:
        if layer.role == "embedding" and (structure.tied or kind not in _PACK_EMBEDDINGS):
            which = "embedding that is tied to the head" if structure.tied else f"embedding of a {kind} model"
            return replace(layer, float_reason=f"no loader of this format takes a packed {which}")
        is_other = are_fused if layer.fused_in else type(model.get_submodule(layer.name)) is Conv1D
        return replace(layer, special_case=layer.special_case or SpecialCase.NO_LINEAR) if is_other else layer

    return replace(structure, layers=tuple(map(limited, structure.layers)))
