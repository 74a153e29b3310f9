"""A weight matrix of a model, and what its name says about its job."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from hf_mixq.quant.scheme import Scheme

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}

# The first match wins.
_ROLES = {
    "lm_head": r"(^|\.)(lm_head|embed_out)$",
    "embedding": r"(^|\.)(embed_tokens\w*|wte|embed_in|word_embeddings)$",
    "router": r"\.(gate|router(\.\w+)?|shared_expert_gate|modality_router)$",
    "expert.gate": r"\.experts\.\d+\.(gate_proj|w1)$",
    "expert.up": r"\.experts\.\d+\.(up_proj|w3)$",
    "expert.down": r"\.experts\.\d+\.\w+$",
    "mla.a": r"\.(q_a_proj|kv_a_proj\w*)$",
    "lin_attn.ab": r"\.in_proj_(a|b|ba)$",
    "ssm.x_dt": r"\.(x_proj|dt_proj)$",
    "lin_attn": r"\.(linear_attn|mamba|mixer|conv)\.",
    "attention": r"\.\w*(attn|attention)\w*\.",
    "mlp.gate": r"\.(gate_proj|gate_up_proj|w1)$",
    "mlp.up": r"\.(up_proj|c_fc|fc1|fc_in|w3|dense_h_to_4h)$",
    "mlp.down": r"\.(down_proj|c_proj|fc2|fc_out|w2|dense_4h_to_h)$",
    "other": r"",
}
ROLES = tuple(_ROLES)


def role_of(name: str) -> str:
    return _role_of(re.sub(r"\.experts\.\d+\.", ".experts.0.", name))


@lru_cache(maxsize=256)
def _role_of(name: str) -> str:
    return next(role for role, pattern in _ROLES.items() if re.search(pattern, name))


def portable_name(name: str) -> str:
    """A name without the parts that differ between tools, and between a checkpoint and the loaded model."""
    name = re.sub(r"^((base_model|model|language_model|transformer|module|_orig_mod)\.)+", "", name)
    name = name.replace(".block_sparse_moe.", ".mlp.").replace(".switch_mlp.", ".experts.")
    name = name.removesuffix(".weight").replace(".router.layer", ".router")
    for ours, theirs in MIXTRAL_PROJECTIONS.items():
        if ".experts." in name and name.endswith(f".{theirs}"):
            return name.removesuffix(theirs) + ours
    return name


class SpecialCase(StrEnum):
    """What sets a layer's architecture apart, so that only some runtimes load it packed."""

    REARRANGED = "experts with biases or transposed weights"
    SCALED_INPUTS = "experts whose routing weights scale their inputs"
    ENCODER = "encoders"
    FLOAT_HEAD = "head in this architecture"
    NO_LINEAR = "Conv1D layers or experts that it reads only as one tensor, in the compressed-tensors format"


@dataclass(frozen=True)
class ExpertPart:
    group: str  # the name of the module that holds all of a block's experts
    index: int
    projection: str


def expert_part(name: str) -> ExpertPart | None:
    """For names in files. A `Layer` has this as a field."""
    match = re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)", name)
    return ExpertPart(match[1], int(match[2]), match[3]) if match else None


@dataclass(frozen=True)
class Layer:
    name: str
    rows: int
    columns: int
    role: str
    block: int | None  # None for the embedding and the head
    float_size: int = 2  # bytes per weight in the source
    expert: ExpertPart | None = None
    fused_in: str | None = None  # the model's parameter that holds it together with others
    float_reason: str | None = None  # why it must stay float in every runtime
    subclass: str | None = None  # of nn.Linear, with the same arithmetic
    special_case: SpecialCase | None = None
    first_reader: str | None = None  # the first layer of its module that reads the same input, if it has company
    # A GGUF file decides the next three.
    stored_with: str | None = None  # layers that have the same name here are in one tensor
    stored_rows: int | None = None  # the file may pad or repeat the rows
    column_run: int = 0  # if the file reorders the columns, how many stay together

    @classmethod
    def named(cls, name: str, rows: int, columns: int, block: int | None, float_size: int = 2) -> "Layer":
        return cls(name, rows, columns, role_of(name), block, float_size, expert_part(name))

    @property
    def weights(self) -> int:
        return self.rows * self.columns

    @property
    def parameter(self) -> str:
        return self.fused_in or f"{self.name}.weight"

    @property
    def expert_group(self) -> str | None:
        return self.expert.group if self.expert else None

    @property
    def holder(self) -> str:
        """The module that holds its weight in a working copy, where a projection of all experts is one tensor."""
        return f"{self.expert.group}.{self.expert.projection}" if self.expert and self.fused_in else self.name

    def counts_as_active(self, top_k: int) -> bool:
        """For the work on one token, where a block's first `top_k` experts stand for those that it is routed to."""
        return not self.expert or self.expert.index < top_k

    def stored_bytes(self, scheme: Scheme) -> int:
        rows = self.rows if self.stored_rows is None else self.stored_rows
        return rows * self.columns * self.float_size if scheme.is_float else scheme.packed_bytes(rows, self.columns)
