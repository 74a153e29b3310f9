"""What a runtime loads from files of one format, as data. Each format lists its own runtimes."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from hf_mixq.quant.layer import Layer, SpecialCase, expert_part
from hf_mixq.quant.ranges import ActivationRange, overflows_fp16
from hf_mixq.quant.scheme import WORD, Scheme
from hf_mixq.quant.types.integer import Integer
from hf_mixq.spec import OWN, STOCK, listing

USUAL_SPLITS = (1, 2, 4, 8)  # tensor-parallel sizes
# The special cases that stock Transformers loads packed.
STOCK_CASES = (SpecialCase.REARRANGED, SpecialCase.JOINED, SpecialCase.ENCODER, SpecialCase.FLOAT_HEAD)


@dataclass(frozen=True)
class Runtime:
    name: str
    widths: tuple[Scheme, ...]  # the quantization types that the allocator chooses from
    # These types load too, but are used only if `bits`, `overrides` or a plan names them.
    rare_widths: tuple[Scheme, ...] = ()
    group_sizes: tuple[int, ...] = ()  # the only group sizes that the runtime loads; empty if it has no such limit
    server: str | None = None  # the inference server whose loaders and kernels read the files
    # The layers that the runtime multiplies as one matrix, by the name of the fused layer.
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # other servers' names for the fused layers
    needs_fused_entries: bool = False  # whether the config must name a fused layer itself, not only its parts
    # Maps a regex for the names of layers that must stay float to the reason.
    kept_float: Mapping[str, str] = field(default_factory=dict)
    fuses_experts: bool = False  # one module holds all of a block's experts, with all their projections
    stacks_experts: bool = False  # each projection of a block's experts is one tensor
    uniform_experts: bool = False  # the experts of all blocks share one scheme
    packs_experts: bool = True
    needs_packed_experts: bool = False
    asymmetric_experts: bool = True
    widest_asymmetric: int = 0
    row_multiple: int = WORD
    packs_embedding: bool = False  # whether it loads a packed embedding, and a head that is tied to one
    # A runtime without `packs_embedding` may still load a packed embedding that is symmetric and not tied to the head.
    # These are the bit widths at which it does.
    embedding_bits: tuple[int, ...] = ()
    # The embedding gets a less precise type than this only if the user asks for one. Such a type hurts rare tokens, and
    # calibration sees few of them.
    narrowest_embedding: Scheme | None = None
    mixes_float: bool = False  # the allocator may leave any layer float
    packs_subclasses: bool = False  # whether it loads packed layers whose class is a subclass of nn.Linear
    special_cases: tuple[SpecialCase, ...] = ()  # the special cases that the runtime loads packed
    # The decoding time per weight for each type; empty unless the types differ much in speed.
    kernel_times: Mapping[str, float] = field(default_factory=dict)
    fp16_sums: tuple[str, ...] = ()  # types whose kernels, on some device, keep the sum of 32 inputs in fp16
    fp16_inputs: tuple[str, ...] = ()  # types whose kernels convert the inputs themselves to fp16
    holding_widths: tuple[Scheme, ...] = ()  # types that are used only to keep the values of a quantized source
    to_go_smaller: str = f'use runtime="{OWN}" for ternary layers and packed embeddings'

    @property
    def weight_only_widths(self) -> list[Scheme]:
        """Lists the types that leave activations alone, with those that are otherwise used only on request."""
        return [width for width in self.widths + self.rare_widths + self.holding_widths if not width.inputs]

    def loads(self, scheme: Scheme) -> bool:
        return any(scheme.width == known.width for known in self.widths + self.rare_widths)

    def spellings(self, width: Scheme) -> tuple[Scheme, ...]:
        """Returns the types that a user means by `width`.

        A number of bits means this runtime's integer type or, if it has none, all of its types with that many bits.
        """
        matching = tuple(known for known in self.widths + self.rare_widths if known.bits == width.bits)
        matching = tuple(known for known in matching if isinstance(known, Integer)) or matching
        return matching if matching and isinstance(width, Integer) else (width.grouped(),)

    def unit_name(self, layer_name: str) -> str:
        """Returns the name of the runtime's module that holds this layer. Layers in one module must share a scheme."""
        if expert := expert_part(layer_name):
            if self.uniform_experts:
                return "experts"
            if self.stacks_experts:
                return f"{expert.group}.{expert.projection}"
            return expert.group if self.fuses_experts else layer_name
        parent, dot, last = layer_name.rpartition(".")
        return parent + dot + next((whole for whole, parts in self.fused.items() if last in parts), last)

    def fused_names(self, layer_name: str) -> list[str]:
        """Returns the names under which servers look for this layer's scheme, if they fuse it with others."""
        expert = expert_part(layer_name) if self.uniform_experts else None
        if expert:
            return [expert.group]
        whole = self.unit_name(layer_name)
        parent, dot, last = whole.rpartition(".")
        spellings = dict.fromkeys((last, self.aliases.get(last, last)))
        return [] if whole == layer_name else [parent + dot + spelling for spelling in spellings]

    def objection(self, layer: Layer, scheme: Scheme, tensor_parallel: int = 1) -> str | None:
        """Returns why this runtime can't load the layer in this scheme, if it can't."""
        return None if scheme.is_float else self._layer_objection(layer) or self._scheme_objection(layer, scheme)

    def overflows(self, scheme: Scheme, peaks: ActivationRange) -> bool:
        """Whether a kernel for this scheme would give infinity on activations of this range."""
        if str(scheme) in self.fp16_sums:
            return overflows_fp16(peaks.input_sums)
        return str(scheme) in self.fp16_inputs and overflows_fp16(max(peaks.inputs, peaks.outputs))

    def _layer_objection(self, layer: Layer) -> str | None:
        if layer.role == "router":
            return "routers must stay float"
        if layer.float_reason:
            return layer.float_reason
        case = layer.special_case
        if case and case not in self.special_cases:
            other = runtime_for([case])
            if other == self.name:
                return f"{self.name} loads a packed {case} only in its default format, of plain integers"
            return f'{self.name} loads no packed {case}; runtime="{other}" does'
        if layer.subclass and not self.packs_subclasses:
            return f'Transformers loads no packed {layer.subclass}, a subclass of nn.Linear; runtime="{OWN}" does'
        if layer.role == "embedding" and not (self.packs_embedding or self.embedding_bits):
            return f"{self.name} loads no packed embedding"
        if layer.expert and not self.packs_experts:
            return f"{self.name} runs no quantized experts"
        return next((why for pattern, why in self.kept_float.items() if re.search(pattern, layer.name)), None)

    def _scheme_objection(self, layer: Layer, scheme: Scheme) -> str | None:
        bits = self.embedding_bits
        if layer.role == "embedding" and bits and not (scheme.sym and scheme.bits in bits):
            return f"{self.name} loads a symmetric embedding of {listing(bits)} bits only"
        is_copy = scheme in self.holding_widths and layer.release and layer.release.is_held_by(scheme)
        if not (is_copy or self.loads(scheme)):
            return f"{self.name} runs no {scheme.grouped()} layers"
        if scheme.has_own_groups:
            if (layer.columns + layer.dead_columns) % scheme.block:
                return f"its {layer.columns} inputs are not a multiple of {scheme}'s {scheme.block}"
            if layer.storage and layer.storage.column_run % scheme.block:
                run = layer.storage.column_run
                return f"the file reorders its inputs in runs of {run}, which would split {scheme}'s {scheme.block}"
            return None
        if not scheme.sym and not self.widest_asymmetric:
            return f"{self.name} needs symmetric layers"
        if not scheme.sym and scheme.bits > self.widest_asymmetric:
            return f"{self.name} loads {scheme.grouped()} layers only if they are symmetric"
        if not scheme.sym and layer.expert and not self.asymmetric_experts:
            return f"{self.name} needs symmetric experts"
        if self.group_sizes and scheme.group_size not in self.group_sizes:
            return f"{self.name} needs groups of {listing(self.group_sizes[:-1])} or {self.group_sizes[-1]}"
        if layer.columns % WORD or layer.rows % self.row_multiple:
            return f"its shape, {layer.rows}×{layer.columns}, is not a multiple of {WORD}"
        if scheme.group_size > 0 and layer.columns % scheme.group_size:
            return f"its {layer.columns} inputs are not a multiple of the group size, {scheme.group_size}"
        return None

    def misfits(self, schemes: Mapping[Layer, Scheme], tensor_parallel: int = 1) -> Iterator[str]:
        """Yields the layers that keep this runtime from loading a model with these schemes, each with the reason."""
        distinct = {(layer.signature, scheme): (layer, scheme) for layer, scheme in schemes.items()}
        for layer, scheme in distinct.values():
            if objection := self.objection(layer, scheme, tensor_parallel):
                yield f"{layer.name} ({objection})"
            elif layer.expert and scheme.is_float and self.needs_packed_experts:
                yield f"{layer.name} ({self.name} loads no float experts in this format)"
        if tensor_parallel != 1:
            return
        firsts: dict[str, Layer] = {}
        for layer, scheme in schemes.items():
            first = firsts.setdefault(layer.storage.unit if layer.storage else self.unit_name(layer.name), layer)
            if schemes[first] != scheme:
                yield f"{layer.name} ({self.name} needs it to have the scheme of {first.name})"


def runtime_for(cases: Collection[SpecialCase]) -> str:
    """Returns the most widely installed runtime that loads all of these cases."""
    return STOCK if set(cases) <= set(STOCK_CASES) else OWN


def head_split_objection(heads: int | None, key_value_heads: int | None, *, ways: int) -> str | None:
    if heads and heads % ways:
        return f"{heads} attention heads can't be split {ways} ways"
    if key_value_heads and key_value_heads % ways and ways % key_value_heads:
        return f"{key_value_heads} key-value heads can't be split {ways} ways"
    return None
