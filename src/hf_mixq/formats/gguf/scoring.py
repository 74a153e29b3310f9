"""Puts a GGUF file's weights into copies of its base model's modules, a block at a time, so that it can be scored."""

from collections.abc import Callable, Mapping, Sequence

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor, nn

from hf_mixq.formats.gguf.files import FLOAT_TYPES, GgufModel, GgufTensor
from hf_mixq.formats.gguf.matching import SPLIT_MLA, joined_mla, match_gguf, require_all_blocks
from hf_mixq.formats.gguf.padding import Padding
from hf_mixq.formats.gguf.placement import Placement
from hf_mixq.hf.model.materialize import Materializer, round_inputs, set_parameter, set_weights
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import with_all_tables
from hf_mixq.quant import Layer, Stack
from hf_mixq.quant.activations import GGML_INPUTS, Activations
from hf_mixq.spec import MixqError, listing


def as_candidate(gguf: GgufModel, runner: Runner, base: str) -> tuple[dict[str, nn.Module], Callable[[int], nn.Module]]:
    """Returns the GGUF's embedding and head by name, and a function that builds a block with the GGUF's weights.

    `runner` runs the float model that the GGUF was made from, and `base` is that model's name.
    """
    runner = Runner(runner.model, with_all_tables(runner.structure, runner.model), runner.store)
    padding = Padding.of(runner.structure, runner.text_config)
    gguf = padding.removed_from_file(gguf) if padding else gguf
    match = match_gguf(runner, gguf)
    structure = runner.structure
    name = gguf.files[0].name
    require_all_blocks(match, structure, f"{name} is not a GGUF of {base}", "Give the model that it was made from.")
    if match.foreign:
        raise MixqError(
            f"{name} has other norms or biases than {base}, such as {match.foreign[0]}, and only a GGUF's matrices "
            "are scored. Give the very model that it was made from, or if it was exported from a checkpoint with "
            'other norms (AWQ, effort="best"), score that checkpoint.'
        )
    # Some tensors need no match. Blocks for multi-token prediction never run here, and the converter copies MXFP4 and
    # integer tensors as they were released.
    used = (
        tensor
        for tensor in gguf.tensors.values()
        if (tensor.block or 0) < structure.depth and not SPLIT_MLA.search(tensor.name)
    )
    unplaced = [
        tensor.name
        for tensor in used
        if tensor.type not in (*FLOAT_TYPES, "MXFP4", "I32") and tensor.name not in match.placements
    ]
    if unplaced:
        raise MixqError(
            f"{listing(unplaced, 3)} of {name} can't be mapped to the base's layers, so the KL would leave their error "
            "out. Measure this file with `llama-perplexity --kl-divergence`."
        )

    placed = match.layers
    roundings = {
        layer: _input_rounding(gguf.tensors[tensor])
        for tensor, placements in match.placements.items()
        for placement in placements
        for layer in placement.layers
    }

    def opener(index: int) -> nn.Module:
        block = runner.open(index)
        layers = [layer for layer in structure.by_block[index] if layer.name in placed]
        weights = _weights(runner, block, layers, gguf, match.placements)
        if mla := joined_mla(gguf.tensors, index):
            layers += [layer for layer in structure.by_block[index] if layer.name.endswith("kv_b_proj")]
            weights[layers[-1].name] = mla.values()
        for layer in layers:
            stack = Stack((layer,))
            set_weights(
                runner.module_of(block, layer), stack, stack.join([weights[layer.name]]).to(runner.devices[index])
            )
            round_inputs(runner.module_of(block, layer), roundings.get(layer.name), None)
        return block

    def end(module: str, layer: Layer, tensor: str) -> nn.Module:
        """Copies the embedding or head with the weights of `tensor`. A tied head may have its own tensor and type."""
        twin = Materializer(runner.device, runner.dtype)(runner.model.get_submodule(module))
        set_parameter(
            twin, "weight", _weights(runner, None, [layer], gguf, {tensor: match.placements[tensor]})[layer.name]
        )
        if module == structure.head:
            round_inputs(twin, _input_rounding(gguf.tensors[tensor]), None)
        return twin

    ends = {}
    for layer in structure.by_block[None]:
        holders = [key for key, placements in match.placements.items() if layer.name in placements[0].layers]
        if holders:
            # A tied layer may be in two tensors. By name, the embedding (token_embd) sorts after the head (output).
            ends[layer.name] = end(layer.name, layer, max(holders))
            if structure.tied and layer.name == structure.embedding:
                ends[structure.head] = end(structure.head, layer, min(holders))
    return ends, opener


def _input_rounding(tensor: GgufTensor) -> Activations | None:
    block, _ = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.type]]
    return GGML_INPUTS.get(block)


def _weights(
    runner: Runner,
    block: nn.Module | None,
    layers: Sequence[Layer],
    gguf: GgufModel,
    placements: Mapping[str, Sequence[Placement]],
) -> dict[str, Tensor]:
    """Returns the layers' weights as the GGUF has them. Rows that it lacks keep the base model's values."""
    stacks = {layer.name: Stack((layer,)) for layer in layers}
    weights = {
        name: stack.each(runner.weight(block, stack))[0].to("cpu", torch.float32, copy=True)
        for name, stack in stacks.items()
    }
    for name, matrices in placements.items():
        tensor = gguf.tensors[name]
        if matrices[0].layers[0] not in weights:
            continue
        for expert, placement in enumerate(matrices):
            values = tensor.values(expert if len(tensor.shape) == 3 else ...)
            if placement.columns is not None:
                values = values[:, placement.columns.argsort()]
            places = torch.arange(len(values)) if placement.rows is None else placement.rows
            start = 0
            for layer_name in placement.layers:
                weight = weights[layer_name]
                in_layer = (places >= start) & (places < start + len(weight))
                weight[places[in_layer] - start] = values[in_layer]
                start += len(weight)
    return weights
