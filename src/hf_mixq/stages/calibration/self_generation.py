"""Calibration text that the model writes itself, from the package's prompts."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.tokenize import packaged
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.offload import is_out_of_memory
from hf_mixq.hf.model.runner import Runner
from hf_mixq.stages.calibration.rng import GENERATION, draw, uniforms
from hf_mixq.utils import fingerprint, new_entry, open_entry
from hf_mixq.utils.devices import free_bytes
from hf_mixq.utils.progress import bar

PIECE_TOKENS = 256
OFFLOADED_NEW_TOKENS = 32  # every new token reads all offloaded weights once more
_HOST_WIDTH, _ACCELERATOR_WIDTH = 64, 512  # there, a step's launches take longer than its arithmetic
_FREE_SHARE = 4


def generated_samples(model: FloatModel, encoder: Encoder, count: int, seed: int) -> Iterator[Tensor]:
    """Samples without end. They are written, and cached, `count` at a time."""
    runner, group, length = model.runner, model.group, encoder.length
    prompts = packaged("prompts.jsonl", encoder, as_prompt=True)
    piece = min(PIECE_TOKENS, length, runner.context or PIECE_TOKENS)
    prompts = [
        prompt if len(prompt) <= piece // 2 else encoder.with_bos(prompt[-max(piece // 2 - 1, 1) :])
        for prompt in prompts
    ]
    new_tokens = piece - min(map(len, prompts))
    if prefills := any(group.gather(runner.fetches_weights)):
        new_tokens = min(new_tokens, OFFLOADED_NEW_TOKENS)
        new_tokens = max(1, min(new_tokens, (runner.context or 2 * piece) - max(map(len, prompts))))
    numbers = itertools.count()
    for round_ in itertools.count():
        chosen, tokens = [], 0
        while tokens < count * length:
            chosen.append(next(numbers))
            tokens += min(len(prompts[chosen[-1] % len(prompts)]) + new_tokens, piece)
        folder = (
            model.cache
            / "texts"
            / fingerprint(model.identity, prompts, count, length, new_tokens, prefills, seed, round_)
        )
        entry = open_entry(folder)
        if all(group.gather(entry is not None)) and entry:
            samples = entry.read("tokens")["rows"]
        else:
            pieces = group.unshard(_write(runner, prompts, group.shard(chosen), new_tokens, seed, prefills))
            samples = torch.stack(list(encoder.pack((ids[:piece] for ids in pieces), length))[:count])
            with new_entry(folder) as draft:
                draft.write("tokens", {"rows": samples})
        yield from samples


def _write(
    runner: Runner, prompts: list[list[int]], numbers: Sequence[int], length: int, seed: int, prefills: bool
) -> list[list[int]]:
    """Unless it `prefills`, longer prompts are fed a token a step. Then attention needs no padding or mask."""
    shared = (max if prefills else min)(map(len, prompts))
    width = _width(runner, len(numbers), length + shared)
    pieces: list[list[int]] = []
    with runner.shell() as shell, bar("Generating text", len(numbers) * length) as progress:
        while batch := numbers[len(pieces) : len(pieces) + width]:
            starts = [prompts[number % len(prompts)][:shared] for number in batch]
            rests = [prompts[number % len(prompts)][shared:] for number in batch]
            forced = torch.tensor([(rest + [-1] * length)[:length] for rest in rests], device=runner.device)
            points = torch.stack([uniforms(seed, GENERATION, number, length) for number in batch])

            def choose(step: int, logits: Tensor, points: Tensor = points, forced: Tensor = forced) -> Tensor:
                progress.update(len(points))
                return draw(logits.float().softmax(-1), points[:, step]).where(forced[:, step] < 0, forced[:, step])

            try:
                written = shell.generate(starts, length, choose).tolist()
            except (MemoryError, RuntimeError) as error:
                if width == 1 or not is_out_of_memory(error):
                    raise
                width //= 2
            else:
                pieces += [start + rest for start, rest in zip(starts, written, strict=True)]
    return pieces


def _width(runner: Runner, numbers: int, length: int) -> int:
    """How many pieces to write at once: all that fit if the weights are offloaded, since each batch rereads them."""
    blocks = [runner.structure.by_block[index] for index in range(runner.structure.depth)]
    cached = sum(2 * min(layer.rows for layer in layers if layer.role != "router") for layers in blocks if layers)
    widest = max(layer.rows for layers in blocks for layer in layers)
    a_piece = runner.dtype.itemsize * (length * (cached + 2 * widest) + 4 * runner.text_config.vocab_size)
    fitting = max(1, free_bytes(runner.device) // _FREE_SHARE // a_piece)
    enough = _HOST_WIDTH if runner.device.type == "cpu" else _ACCELERATOR_WIDTH
    return min(fitting, max(numbers, 1) if runner.fetches_weights else enough)
