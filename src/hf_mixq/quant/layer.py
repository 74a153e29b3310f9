"""A `Layer` describes one weight matrix of a model, and a `Stack` several that are worked on as one tensor."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from hf_mixq.quant.release import Release
from hf_mixq.quant.scheme import Scheme
from hf_mixq.spec import role_of
from hf_mixq.utils import grouped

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

    unit: str  # layers with the same `unit` are stored in one tensor
    rows: int  # the number of rows in the file, which may pad or repeat the layer's rows
    column_run: int = 0  # if the file reorders the columns, how many neighbouring ones move together


@dataclass(frozen=True)
class Layer:
    name: str
    rows: int
    columns: int
    role: str
    block: int | None  # None for the embedding, the head and the towers
    float_size: int = 2  # bytes per weight in the source
    expert: ExpertPart | None = None
    fused_in: str | None = None  # the name of the model's parameter, if that holds other layers' weights too
    float_reason: str | None = None  # why the layer must stay float in every runtime
    # Why hf-mixq can't pack this layer, though the runtime could load it packed. The run then fails, unless the user
    # asks to keep the layer float.
    refusal: str | None = None
    subclass: str | None = None  # the name of its class, if that subclasses nn.Linear with the same arithmetic
    special_case: SpecialCase | None = None
    # If this layer shares its input with others in the same parent module, the name of the first of them to run.
    first_reader: str | None = None
    storage: Storage | None = None
    release: Release | None = None  # set if the source holds it quantized
    dead_rows: int = 0  # rows of zeros, which the file adds to give an expert a width that more types fit
    dead_columns: int = 0  # columns that the file adds, which read the outputs of another layer's `dead_rows`

    @classmethod
    def named(cls, name: str, rows: int, columns: int, block: int | None, float_size: int = 2) -> "Layer":
        return cls(name, rows, columns, role_of(name), block, float_size, expert_part(name))

    @property
    def weights(self) -> int:
        return self.rows * self.columns

    @property
    def parent_name(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def own_name(self) -> str:
        """The last part of the name, such as q_proj."""
        return self.name.rpartition(".")[2]

    @property
    def parameter(self) -> str:
        return self.fused_in or f"{self.name}.weight"

    @property
    def expert_group(self) -> str | None:
        return self.expert.group if self.expert else None

    @property
    def module_name(self) -> str:
        """The name of the module that holds this layer's weight in a working copy of its block.

        There, the same projection of all experts is one tensor.
        """
        return f"{self.expert.group}.{self.expert.projection}" if self.expert and self.fused_in else self.name

    @property
    def signature(self) -> tuple[object, ...]:
        """The facts about this layer that decide whether a runtime can load it, in `Runtime.objection`.

        Thousands of experts share a few signatures, and each signature needs to be checked only once.
        """
        facts = (self.role, self.rows, self.columns, self.float_reason, self.subclass, self.special_case)
        return (self.own_name, *facts, self.release, self.dead_columns, self.storage and self.storage.column_run)

    def counts_as_active(self, top_k: int) -> bool:
        """Whether this layer counts in the work for one token.

        A token runs only `top_k` of a block's experts, so the first `top_k` are counted in place of those.
        """
        return not self.expert or self.expert.index < top_k

    def stored_bytes(self, scheme: Scheme) -> int:
        rows = self.dead_rows + (self.storage.rows if self.storage else self.rows)
        columns = self.columns + self.dead_columns
        return rows * columns * self.float_size if scheme.is_float else scheme.packed_bytes(rows, columns)


@dataclass(frozen=True)
class Stack:
    """Holds one dense layer, or the same projection of several experts. Experts' tensors have an expert axis first."""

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

    @property
    def indices(self) -> list[int]:
        return [layer.expert.index for layer in self.layers if layer.expert]

    def experts(self, device: torch.device) -> Tensor:
        return torch.tensor(self.indices, device=device)

    def take(self, whole: Tensor) -> Tensor:
        """Selects this stack's experts from a tensor that has an entry for each expert. A dense layer takes it all."""
        return whole.index_select(0, self.experts(whole.device)) if self.is_batched else whole

    def join(self, each: list[Tensor]) -> Tensor:
        return torch.stack(each) if self.is_batched else each[0]

    def each(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.unbind() if self.is_batched else (tensor,)


def stacks(layers: Iterable[Layer], kind: Callable[[Layer], Hashable], device: torch.device) -> Iterator[Stack]:
    """Yields stacks of layers with the same module and `kind`, as many at a time as `device` has room for in fp32."""
    for same in grouped(layers, lambda layer: (layer.module_name, kind(layer))).values():
        size = max((1 << (22 if device.type == "cpu" else 27)) // same[0].weights, 1)
        yield from (Stack(tuple(same[start : start + size])) for start in range(0, len(same), size))
