"""A weight matrix of a model, and several that are worked on as one tensor."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from hf_mixq.quant.scheme import Scheme
from hf_mixq.spec import role_of

TOWER = "tower"  # the role of a vision or audio encoder's layers
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def portable_name(name: str) -> str:
    """Returns the name without the parts that differ between tools, and between a checkpoint and the loaded model."""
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
    JOINED = "model whose tensors Transformers joins or splits as it loads them"
    FLOAT_HEAD = "head in this architecture"
    NO_LINEAR = "Conv1D layers or experts that it reads only as one tensor, in this format"


@dataclass(frozen=True)
class ExpertPart:
    group: str  # the name of the module that holds all of a block's experts
    index: int
    projection: str


def expert_part(name: str) -> ExpertPart | None:
    """Parses an expert layer's name as it appears in files. For a `Layer`, use its `expert` field instead."""
    match = re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)", name)
    return ExpertPart(match[1], int(match[2]), match[3]) if match else None


@dataclass(frozen=True)
class Storage:
    """How a format stores a layer, if not as a matrix of its own in the model's order."""

    unit: str  # layers that have the same name here are in one tensor
    rows: int  # the file may pad or repeat them
    column_run: int = 0  # if the file reorders the columns, how many stay together


@dataclass(frozen=True)
class Layer:
    name: str
    rows: int
    columns: int
    role: str
    block: int | None  # None for the embedding, the head and the towers
    float_size: int = 2  # bytes per weight in the source
    expert: ExpertPart | None = None
    fused_in: str | None = None  # the model's parameter that holds it together with others
    float_reason: str | None = None  # why it must stay float in every runtime
    refusal: str | None = None  # why hf-mixq can't pack what the runtime could; only the user may leave it float
    subclass: str | None = None  # the name of its class, if that subclasses nn.Linear with the same arithmetic
    special_case: SpecialCase | None = None
    first_reader: str | None = None  # if several layers of its module share one input, the first of them
    storage: Storage | None = None
    dead_rows: int = 0  # rows of zeros, which the file adds to give an expert a width that more types fit
    dead_columns: int = 0  # added columns, which read the outputs of another layer's dead rows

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
    def module_name(self) -> str:
        """The module that holds its weight in a working copy, where a projection of all experts is one tensor."""
        return f"{self.expert.group}.{self.expert.projection}" if self.expert and self.fused_in else self.name

    @property
    def signature(self) -> tuple[object, ...]:
        """All that `Runtime.objection` depends on. Thousands of experts share a few signatures, which saves checks."""
        facts = (self.role, self.rows, self.columns, self.float_reason, self.subclass, self.special_case)
        return (self.name.rpartition(".")[2], *facts, self.dead_columns, self.storage and self.storage.column_run)

    def counts_as_active(self, top_k: int) -> bool:
        """Whether it counts in the work for one token. A block's first `top_k` experts stand for the routed ones."""
        return not self.expert or self.expert.index < top_k

    def stored_bytes(self, scheme: Scheme) -> int:
        rows = self.dead_rows + (self.storage.rows if self.storage else self.rows)
        columns = self.columns + self.dead_columns
        return rows * columns * self.float_size if scheme.is_float else scheme.packed_bytes(rows, columns)


@dataclass(frozen=True)
class Stack:
    """A dense layer alone, or one projection of several experts. In that case its tensors have an expert axis."""

    layers: tuple[Layer, ...]

    @property
    def first(self) -> Layer:
        return self.layers[0]

    @property
    def module_name(self) -> str:
        return self.first.module_name

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    @property
    def is_batched(self) -> bool:
        return self.module_name != self.first.name

    def experts(self, device: torch.device) -> Tensor:
        return torch.tensor([layer.expert.index for layer in self.layers if layer.expert], device=device)

    def take(self, whole: Tensor) -> Tensor:
        """Selects this stack's experts from a tensor of its whole module. A dense layer takes all of it."""
        return whole.index_select(0, self.experts(whole.device)) if self.is_batched else whole

    def join(self, each: list[Tensor]) -> Tensor:
        return torch.stack(each) if self.is_batched else each[0]

    def each(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.unbind() if self.is_batched else (tensor,)


def stacks(layers: Iterable[Layer], kind: Callable[[Layer], Hashable], device: torch.device) -> Iterator[Stack]:
    """Yields stacks of layers with the same module and `kind`, as many at a time as `device` has room for in fp32."""
    alike = defaultdict(list)
    for layer in layers:
        alike[layer.module_name, kind(layer)].append(layer)
    for same in alike.values():
        size = max((1 << (22 if device.type == "cpu" else 27)) // same[0].weights, 1)
        yield from (Stack(tuple(same[start : start + size])) for start in range(0, len(same), size))
