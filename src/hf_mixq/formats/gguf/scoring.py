"""Puts a GGUF file's weights into copies of its base model's modules, a block at a time, so that it can be scored."""

from collections.abc import Iterator

from torch import Tensor, nn

from hf_mixq.formats.gguf.files import GgufModel, GgufTensor
from hf_mixq.formats.gguf.matching import SPLIT_MLA, Match, joined_mla, match_gguf, weight_of
from hf_mixq.formats.gguf.padding import Padding
from hf_mixq.formats.gguf.tables import TABLE, has_table
from hf_mixq.hf.model.materialize import round_inputs, set_parameter, set_weights
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import block_tables, with_all_tables
from hf_mixq.hf.model.variant import Variant
from hf_mixq.quant import Layer, Stack
from hf_mixq.quant.activations import Activations, ggml_inputs
from hf_mixq.spec import MixqError, listing


def as_candidate(gguf: GgufModel, runner: Runner, base: str) -> Variant:
    """Returns the model with the GGUF's embedding and head, whose blocks get the GGUF's weights as they are opened.

    `runner` runs the float model that the GGUF was made from, and `base` is that model's name.
    """
    runner = runner.with_structure(with_all_tables(runner.structure, runner.model))
    padding = Padding.of(runner.structure, runner.text_config)
    gguf = padding.removed_from_file(gguf) if padding else gguf
    match = match_gguf(runner, gguf)
    structure = runner.structure
    tables = block_tables(structure, runner.model) if has_table(structure, runner.model, gguf) else {}
    _require_scorable(gguf, match, structure.depth, base, [TABLE] if tables else [])
    layers = {layer.name: layer for layer in structure.layers}

    def weights_in(tensor: GgufTensor, block: nn.Module | None) -> Iterator[tuple[Layer, Tensor]]:
        """Yields the layers that `tensor` is made of, each with its rows replaced by the tensor's."""
        for expert, placement in zip(tensor.matrices, match.placements[tensor.name], strict=True):
            owners = [layers[name] for name in placement.layers]
            weights = [weight_of(runner, block, layer) for layer in owners]
            yield from zip(owners, placement.restore(tensor.values(expert), weights), strict=True)

    def look_up(_: nn.Module, args: tuple[Tensor, ...], rows: Tensor) -> Tensor:
        return gguf.tensors[TABLE].values(args[0].flatten().cpu().numpy()).view_as(rows).to(rows)

    def opener(index: int) -> nn.Module:
        block = runner.open(index)

        def install(layer: Layer, weight: Tensor, tensor: GgufTensor) -> None:
            module = runner.module_of(block, layer)
            stack = Stack((layer,))
            set_weights(module, stack, stack.join([weight]).to(runner.devices[index]))
            round_inputs(module, _input_rounding(tensor), None)

        for tensor in gguf.in_block(index):
            if tensor.name in match.placements:
                for layer, weight in weights_in(tensor, block):
                    install(layer, weight, tensor)
        mla = joined_mla(gguf, index)
        for layer in structure.by_block[index]:
            if mla and layer.name.endswith("kv_b_proj"):
                install(layer, mla.values(), mla)
        for name in tables:
            if name.startswith(f"{structure.block_name(index)}."):
                block.get_submodule(structure.local_name(name)).register_forward_hook(look_up)
        return block

    def end(module: str, tensor_name: str) -> nn.Module:
        """Copies the embedding or head with a tensor's weights. A tied head may have its own tensor and type."""
        tensor = gguf.tensors[tensor_name]
        twin = runner.materializer()(runner.model.get_submodule(module))
        _, weight = next(weights_in(tensor, None))
        set_parameter(twin, "weight", weight)
        if module == structure.head:
            round_inputs(twin, _input_rounding(tensor), None)
        return twin

    ends = {}
    for layer in structure.by_block[None]:
        holders = [key for key, placements in match.placements.items() if layer.name in placements[0].layers]
        if holders:
            # A tied layer may be in two tensors. By name, the embedding (token_embd) sorts after the head (output).
            ends[layer.name] = end(layer.name, max(holders))
            if structure.tied and layer.name == structure.embedding:
                ends[structure.head] = end(structure.head, min(holders))
    return Variant(runner, ends, opener)


def _require_scorable(gguf: GgufModel, match: Match, depth: int, base: str, looked_up: list[str]) -> None:
    name = gguf.files[0].name
    match.require_all_blocks(f"{name} is not a GGUF of {base}", "Give the model that it was made from.")
    if match.foreign:
        raise MixqError(
            f"{name} has other norms or biases than {base}, such as {match.foreign[0]}, and only a GGUF's matrices "
            "are scored. Give the very model that it was made from, or if it was exported from a checkpoint with "
            'other norms (AWQ, effort="best"), score that checkpoint.'
        )
    unplaced = [
        key
        for key, tensor in gguf.tensors.items()
        if tensor.is_quantized
        and key not in looked_up
        and not (key in match.placements or SPLIT_MLA.search(key) or tensor.is_mtp(depth))
    ]
    if unplaced:
        raise MixqError(
            f"{listing(unplaced, 3)} of {name} can't be mapped to the base's layers, so the KL would leave their error "
            "out. Measure this file with `llama-perplexity --kl-divergence`."
        )


def _input_rounding(tensor: GgufTensor) -> Activations | None:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    block, _ = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.type]]
    return ggml_inputs(block) if block > 1 else None
