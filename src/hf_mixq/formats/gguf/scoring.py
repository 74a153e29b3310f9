"""A GGUF file's values in the place of its base model's, a block at a time."""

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
    """Its embedding and head, and what opens each of its blocks. `runner` runs the base."""
    runner = Runner(runner.model, with_all_tables(runner.structure, runner.model), runner.store)
    padding = Padding.of(runner.structure, runner.text_config)
    gguf = padding.removed_from_file(gguf) if padding else gguf
    match, structure, name = match_gguf(runner, gguf), runner.structure, gguf.files[0].name
    require_all_blocks(match, structure, f"{name} is not a GGUF of {base}", "Give the model that it was made from.")
    if match.foreign:
        raise MixqError(
            f"{name} has other norms or biases than {base}, such as {match.foreign[0]}, and only a GGUF's matrices "
            "are scored. Give the very model that it was made from, or if it was exported from a checkpoint with "
            'other norms (AWQ, effort="best"), score that checkpoint.'
        )
    # Blocks for speculation never run, and the converter copies MXFP4 and integers as they were released.
    used = (
        one for one in gguf.tensors.values() if (one.block or 0) < structure.depth and not SPLIT_MLA.search(one.name)
    )
    if left := [
        one.name for one in used if one.type not in (*FLOAT_TYPES, "MXFP4", "I32") and one.name not in match.placements
    ]:
        raise MixqError(
            f"{listing(left, 3)} of {name} can't be mapped to the base's layers, so the KL would leave their error "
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
        block, layers = runner.open(index), [one for one in structure.by_block[index] if one.name in placed]
        weights = _weights(runner, block, layers, gguf, match.placements)
        if mla := joined_mla(gguf.tensors, index):
            layers += [one for one in structure.by_block[index] if one.name.endswith("kv_b_proj")]
            weights[layers[-1].name] = mla.values()
        for layer in layers:
            stack = Stack((layer,))
            set_weights(
                runner.module_of(block, layer), stack, stack.join([weights[layer.name]]).to(runner.devices[index])
            )
            round_inputs(runner.module_of(block, layer), roundings.get(layer.name), None)
        return block

    def end(module: str, layer: Layer, tensor: str) -> nn.Module:
        """A tied head may be stored by itself, in a type of its own."""
        twin = Materializer(runner.device, runner.dtype)(runner.model.get_submodule(module))
        set_parameter(
            twin, "weight", _weights(runner, None, [layer], gguf, {tensor: match.placements[tensor]})[layer.name]
        )
        if module == structure.head:
            round_inputs(twin, _input_rounding(gguf.tensors[tensor]), None)
        return twin

    ends = {}
    for layer in structure.by_block[None]:
        if own := sorted(
            (key for key, (one, *_) in match.placements.items() if layer.name in one.layers), reverse=True
        ):
            ends[layer.name] = end(layer.name, layer, own[0])  # token_embd sorts before output
            if structure.tied and layer.name == structure.embedding:
                ends[structure.head] = end(structure.head, layer, own[-1])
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
    """The layers' weights, with the GGUF's values as far as it has them."""
    stacks = {layer.name: Stack((layer,)) for layer in layers}
    weights = {
        name: stack.each(runner.weight(block, stack))[0].to("cpu", torch.float32, copy=True)
        for name, stack in stacks.items()
    }
    for name, matrices in placements.items():
        tensor = gguf.tensors[name]
        for expert, one in enumerate(matrices if matrices[0].layers[0] in weights else ()):
            values, start = tensor.values(expert if len(tensor.shape) == 3 else ...), 0
            values = values if one.columns is None else values[:, one.columns.argsort()]
            places = torch.arange(len(values)) if one.rows is None else one.rows
            for weight in (weights[layer] for layer in one.layers):
                own = (places >= start) & (places < start + len(weight))
                weight[places[own] - start] = values[own]
                start += len(weight)
    return weights
