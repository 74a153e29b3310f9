"""Predicts the size and speed of the file that `llama-quantize` makes for each preset.

Our own file for a preset need not have the same types as that file.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from hf_mixq.formats.gguf.files import GgufModel, GgufTensor, aligned
from hf_mixq.hf.model.structure import ModelStructure, head_counts
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.spec.names import GGUF_PRESETS

# llama.cpp uses these tensors for more than a matrix product, so they stay float.
NEVER_PACKED = re.compile(
    r"_norm\.weight|ffn_gate_inp|altup|laurel|per_layer_model_proj|conv|indexer\.|hc_|attn_rel_b|position_embd"
    r"|token_types|time_mix_(first|[wvag]\d|decay|lerp)"
)
_USUAL = {"Q2_K_S": "Q2_K", "IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S"}
_NARROW = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M")
_WIDENED = {"IQ1_S IQ1_M IQ2_XXS IQ2_XS": "Q2_K", "IQ2_S IQ2_M": "IQ3_S"}  # for those presets' sensitive tensors
_WITHOUT_SUPER_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# llama-quantize's rules go by these kinds of tensor. The patterns find a tensor's kind in its name.
_KINDS = {
    "head": r"^output\.weight",
    "embedding": r"token_embd\.weight",
    "v": r"attn_(v|qkv|kv_b)\.weight",
    "k": r"attn_k\.weight",
    "q": r"attn_q\.weight",
    "output": r"attn_output\.weight",
    "up": "ffn_up",
    "gate": "ffn_gate",
    "down": "ffn_down",
}
# Without a GGUF, these patterns guess a tensor's name from its layer's.
_BY_LAYER = {
    "attn_v": r"\.(v_proj|qkv_proj|in_proj_qkvz?|query_key_value|c_attn)$",
    "attn_k": r"\.k_proj$",
    "attn_q": r"\.q_proj$",
    "attn_output": r"\.(o_proj|dense)$",
    "ffn_down": r"\.(down_proj|output_linear|dense_4h_to_h|w2)$",
    "ffn_up": r"\.((gate_)?up_proj|gate_proj|input_linear|dense_h_to_4h|w[13])$",
}
_HEADER_BYTES = 24
_CODEBOOK_PRESETS = [name for name in GGUF_PRESETS if re.match("IQ[123]", name)]
_SLOWER = 1.05  # our file may be this much slower than llama-quantize's, which leaves room for the estimate's error

# The time per weight relative to Q4_0, from benchmarks/ggml_kernels.py on one x86 core. The time for "float" is Q8_0's,
# scaled by the ratio of their bytes.
KERNEL_TIMES = {
    "IQ1_S": 2.16, "IQ1_M": 2.09, "IQ2_XXS": 2.21, "IQ2_XS": 2.03, "IQ2_S": 1.70, "IQ3_XXS": 2.93, "IQ3_S": 3.21,
    "Q2_K": 0.90, "Q3_K": 1.20, "IQ4_XS": 1.29, "IQ4_NL": 1.04, "Q4_0": 1.00, "Q4_K": 1.00, "Q4_1": 1.31,
    "Q5_0": 1.65, "Q5_K": 1.37, "Q5_1": 1.65, "Q6_K": 1.33, "Q8_0": 1.49, "float": 2.80,
    "Q2_0": 1.09, "MXFP4": 2.67, "NVFP4": 1.95,
}  # fmt: skip


class Matrix(NamedTuple):
    name: str
    rows: int  # of all experts together
    columns: int


@dataclass(frozen=True)
class Shapes:
    """Holds the facts about a model from which `llama-quantize` chooses its types."""

    matrices: Sequence[Matrix]
    other_bytes: int
    depth: int
    queries_a_key: int
    experts: int
    architecture: str = ""
    active_experts: int = 0

    @classmethod
    def of_file(cls, file: GgufModel) -> Self:
        header = _HEADER_BYTES + sum(
            datum.nbytes for key, datum in file.metadata.items() if not key.startswith("split.")
        )
        matrices = []
        other_bytes = 0
        for tensor in sorted(
            file.tensors.values(), key=lambda tensor: (-1 if tensor.block is None else tensor.block, tensor.name)
        ):
            header += tensor.header_bytes
            if is_packable(tensor) and tensor.type != "I32":
                matrices.append(Matrix(tensor.name, tensor.rows, tensor.shape[-1]))
            else:
                other_bytes += aligned(tensor.nbytes)
        return cls(
            matrices,
            aligned(header) + other_bytes,
            file.get("{}.block_count"),
            _queries_a_key(file.get("{}.attention.head_count"), file.get("{}.attention.head_count_kv")),
            file.get("{}.expert_count") or 0,
            file.architecture,
            file.get("{}.expert_used_count") or 0,
        )

    @classmethod
    def of_layers(cls, structure: ModelStructure, text_config: Any, other_bytes: int) -> Self:
        """Estimates the shapes of a model that has not been converted."""
        matrices = []
        for layer in structure.layers:
            if layer.role == "router":
                other_bytes += 4 * layer.weights
            else:
                in_block = f"blk.{layer.block}.{_first_match(_BY_LAYER, layer.name)}"
                name = {"embedding": "token_embd", "lm_head": "output"}.get(layer.role, in_block)
                matrices.append(Matrix(f"{name}.weight", layer.rows, layer.columns))
        experts = max((layer.expert.index + 1 for layer in structure.layers if layer.expert), default=0)
        return cls(matrices, other_bytes, structure.depth, _queries_a_key(*head_counts(text_config)), experts)

    def file_bytes(self, preset: str) -> int:
        """Returns the smaller of the sizes with and without an imatrix, which changes a few presets' types."""
        sizes = (sum(map(_stored_bytes, self.matrices, self.types(preset, has))) for has in (False, True))
        return self.other_bytes + min(sizes)

    def decoding_time(self, preset: str) -> float:
        """Returns the mean kernel time, relative to Q4_0, of the weights that are multiplied to decode a token."""
        has_head = any(matrix.name == "output.weight" for matrix in self.matrices)
        weights = []
        times = []
        for (name, rows, columns), kind in zip(self.matrices, self.types(preset), strict=True):
            # An embedding is only looked up, unless it is the head too.
            if "token_embd" not in name or (name == "token_embd.weight" and not has_head):
                share = self.active_experts / (self.experts or 1) if "_exps" in name else 1
                used = rows * columns * share
                weights.append(used)
                times.append(used * KERNEL_TIMES.get(kind, KERNEL_TIMES["float"]))
        return sum(times) / max(sum(weights), 1)

    def usual_time(self, file_bytes: int, preset: str | None) -> float:
        """Returns the decoding time that users expect: that of `llama-quantize`'s file for the preset, with a margin.

        Without a preset, it takes the IQ1, IQ2 or IQ3 preset whose size is nearest to `file_bytes`. It returns 0 if all
        of those presets are smaller.
        """
        sizes = {name: self.file_bytes(name) for name in _CODEBOOK_PRESETS}
        if preset is None and file_bytes <= max(sizes.values()):
            preset = min(sizes, key=lambda name: abs(sizes[name] - file_bytes))
        return _SLOWER * self.decoding_time(preset) if preset else 0.0

    def types(self, preset: str, has_imatrix: bool = True) -> list[str]:
        """Returns the type that `llama-quantize` gives each of `matrices`."""
        kinds = [_first_match(_KINDS, matrix.name) for matrix in self.matrices]
        usual = _USUAL.get(preset, re.sub("(?<=_K)_.", "", preset))
        seen = Counter[str]()
        types = []
        for kind, (name, _, columns) in zip(kinds, self.matrices, strict=True):
            # A tensor's type depends on its position. llama-quantize takes that to be the number of earlier tensors of
            # the same kind. Only for the MLP of a model with experts does it read the block's number from the name.
            index = seen[kind]
            count = kinds.count(kind) if kind == "v" else self.depth
            seen[kind] += 1
            if self.experts > 1 and kind in ("up", "gate", "down") and not (self.architecture and preset in _NARROW):
                index = int(name.split(".")[1])
            if kind == "head" or (kind == "embedding" and "head" not in kinds):
                is_odd = columns % GGML_TYPES[usual].block or self.architecture == "falcon" or usual == "Q8_0"
                chosen = "Q8_0" if is_odd else "Q5_K" if preset in (*_NARROW, "IQ3_XXS") else "Q6_K"
            else:
                rules = self._exceptions(kind, index, count, has_imatrix).items()
                chosen = next((str(rule) for presets, rule in rules if rule and preset in presets.split()), usual)
            if kind == "v" and self.depth == 80 and self.queries_a_key > 1 and preset not in _NARROW:  # a 70B model
                if chosen in ("Q3_K", "Q4_K") and self.architecture in ("llama", "qwen2", "deci"):
                    chosen = "Q5_K"
            if self.experts == 8 and kind in ("k", "v"):
                chosen = "Q4_K" if preset in _NARROW else "Q8_0"
            if columns % GGML_TYPES[chosen].block:
                chosen = _WITHOUT_SUPER_BLOCKS.get(chosen, "IQ4_NL")
            types.append("F16" if columns % GGML_TYPES[chosen].block else chosen)
        return types

    def _exceptions(self, kind: str, index: int, count: int, has_imatrix: bool) -> Mapping[str, str | bool]:
        """Maps presets to the type of the `index`th tensor of this kind. False stands for the preset's usual type.

        A key may name several presets, with spaces between them.
        """
        is_first = index < count // 16
        is_early = index < count // 8
        is_late = index >= 7 * count // 8
        is_favoured = is_early or is_late or (index - count // 8) % 3 == 2
        is_grouped = self.queries_a_key >= 4
        is_falcon = self.architecture == "falcon"
        match kind:
            case "embedding":
                return _WIDENED | {"IQ3_XXS": "IQ3_S"}
            case "v":
                return {
                    **(dict.fromkeys(_NARROW, "Q4_K") if is_grouped or self.experts >= 4 else _WIDENED),
                    "Q2_K": "Q4_K" if is_grouped else "Q3_K",
                    "Q2_K_S IQ3_XS IQ3_S": is_grouped and "Q4_K",
                    "IQ3_XXS": "Q4_K" if is_grouped else not has_imatrix and "IQ3_S",
                    "IQ3_M": "Q4_K",
                    "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
                    "Q3_K_L": "Q5_K",
                    "IQ4_NL IQ4_XS": is_grouped and "Q5_K",
                    "Q4_K_S": index < 4 and "Q5_K",
                    "Q4_K_M Q5_K_M": is_favoured and "Q6_K",
                }
            case "q" | "k":
                return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}
            case "gate" | "up" if not (is_early or is_late):
                return {"IQ3_XS": "IQ3_XXS"}
            case "output" if is_falcon:
                return {"IQ1_S IQ1_M": "IQ2_XXS", "IQ2_S IQ2_M": "IQ3_S", "Q3_K_L": "Q4_K"}
            case "output" if self.experts == 8:
                others = "Q2_K IQ3_XXS IQ3_XS IQ3_S IQ3_M Q3_K_S Q3_K_M IQ4_XS IQ4_NL Q4_K_S Q4_K_M"
                return dict.fromkeys((*_NARROW, others), "Q5_K")
            case "output":
                return {
                    "IQ1_S IQ1_M": "IQ2_XXS",
                    "IQ2_S IQ2_M IQ3_XXS": "IQ3_S",
                    "Q2_K": "Q3_K",
                    "Q3_K_M IQ3_M": "Q4_K",
                    "Q3_K_L": "Q5_K",
                }
            case "down":
                return {
                    **(_WIDENED if is_early else {}),
                    "Q2_K": "Q3_K",
                    "Q2_K_S": is_early and "Q4_K",
                    "IQ3_XXS": not has_imatrix and ("Q4_K" if is_early else "Q3_K"),
                    "IQ3_M": (is_early or (self.experts == 8 and is_favoured)) and "Q4_K",
                    "Q3_K_M": "Q5_K" if is_first else (is_favoured or not is_falcon) and "Q4_K",
                    "Q3_K_L": "Q4_K" if is_falcon else "Q5_K",
                    "IQ4_NL IQ4_XS": is_early and not has_imatrix and "Q5_K",
                    "Q4_K_S": is_early and not is_falcon and "Q5_K",
                    "Q4_K_M": is_favoured and ("Q5_K" if is_falcon and not is_first else "Q6_K"),
                    "Q5_K_M": is_favoured and "Q6_K",
                    "Q4_0": is_early and has_imatrix and "Q4_1",
                    "Q5_0": is_early and has_imatrix and "Q5_1",
                }
        return {}


def is_packable(tensor: GgufTensor) -> bool:
    return tensor.name.endswith("weight") and tensor.rows > 1 and not NEVER_PACKED.search(tensor.name)


def _first_match(patterns: Mapping[str, str], name: str) -> str:
    return next((key for key, pattern in patterns.items() if re.search(pattern, name)), "other")


def _queries_a_key(*counts: Any) -> int:
    """Takes the numbers of query heads and of key heads. Either may be None, or a list with an item for each block."""
    heads, key_heads = (count[0] if isinstance(count, list) else count for count in counts)
    return heads // key_heads if heads and key_heads else 1


def _stored_bytes(matrix: Matrix, kind: str) -> int:
    _, rows, columns = matrix
    return aligned(2 * rows * columns if kind == "F16" else GGML_TYPES[kind].packed_bytes(rows, columns))
