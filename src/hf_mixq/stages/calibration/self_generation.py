"""Calibration text that the model writes itself, from the package's prompts."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial

import torch
from torch import Tensor

from hf_mixq.hf.data.columns import Conversation
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.tokenize import packaged, packaged_lines
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.memory import top_k
from hf_mixq.hf.model.offload import is_out_of_memory
from hf_mixq.hf.model.runner import ModelShell, Runner
from hf_mixq.spec import MixqError, note
from hf_mixq.stages.calibration.rng import EXCERPTS, GENERATION, REASONING, draw, uniforms
from hf_mixq.utils import ProcessGroup, new_entry, open_in_all
from hf_mixq.utils.devices import DISK_BYTES_A_SECOND, USUAL_FLOPS, free_bytes
from hf_mixq.utils.progress import Advance, step

PIECE_TOKENS = 256
OFFLOADED_NEW_TOKENS = 32  # every new token reads all offloaded weights once more
_HOST_WIDTH = 128  # how many pieces (a prompt and its continuation) a CPU generates in one batch
_ACCELERATOR_WIDTH = 512  # larger, since on an accelerator a step's kernel launches take longer than its arithmetic
_FREE_SHARE = 4  # a batch may take the free memory divided by this
EXCERPT_SHARE = 0.5  # the share of the pieces that may start from an excerpt of the user's text
_SAMPLES_A_TASK = 8  # one sample in this many is a single answer with reasoning or tools


def generated_samples(
    model: FloatModel,
    encoder: Encoder,
    count: int,
    seed: int,
    title: str = "Generating text",
    given: Sequence[Tensor] = (),
) -> Iterator[Tensor]:
    """Yields samples without end. They are generated, and cached, `count` at a time.

    A sample is packed from short pieces, each a prompt and its continuation. Up to half of the prompts are excerpts of
    the `given` samples.
    """
    runner = model.runner
    group = model.group
    length = encoder.length
    piece = min(PIECE_TOKENS, length, runner.context or PIECE_TOKENS)
    prompts = [
        prompt if len(prompt) <= piece // 2 else encoder.with_bos(prompt[-max(piece // 2 - 1, 1) :])
        for prompt in packaged("prompts.jsonl", encoder, as_prompt=True)
    ]
    excerpts = _excerpts(given, encoder, int(EXCERPT_SHARE * count * length / piece), math.ceil(piece / 8), seed)
    if excerpts:
        prompts = _alternating(excerpts, prompts, count * length // piece)
    new_tokens = piece - min(map(len, prompts))
    prefills = any(group.gather(runner.fetches_weights))
    if prefills:
        new_tokens = min(new_tokens, OFFLOADED_NEW_TOKENS)
        new_tokens = max(1, min(new_tokens, (runner.context or 2 * piece) - max(map(len, prompts))))
    tasks = [] if prefills else [prompt for prompt in reasoning_prompts(encoder) if len(prompt) <= 3 * length // 4]
    places = range(1, count, _SAMPLES_A_TASK) if tasks else range(0)
    numbers = itertools.count()
    for round_ in itertools.count():
        chosen = []
        tokens = 0
        while tokens < (count - len(places)) * length:
            chosen.append(next(numbers))
            tokens += min(len(prompts[chosen[-1] % len(prompts)]) + new_tokens, piece)
        folder = model.cache.path("texts", prompts, tasks, count, length, new_tokens, prefills, seed, round_)
        entry = open_in_all(folder, group)
        if entry:
            yield from entry.read("tokens")["rows"]
            continue
        if prefills:
            _tell_time(runner, math.ceil(len(chosen) / group.size), new_tokens, max(map(len, prompts)))
        with runner.shell() as shell, step(title, len(chosen) * new_tokens + len(places) * length) as advance:
            write = partial(_write, shell, group, advance, seed, prefills)
            pieces = write(prompts, chosen, new_tokens, GENERATION)
            samples = list(encoder.pack((ids[:piece] for ids in pieces), length))[: count - len(places)]
            if places:
                asked = range(round_ * len(places), (round_ + 1) * len(places))
                answers = write(tasks, asked, length - min(map(len, tasks)), REASONING)
                for place, ids in zip(places, answers, strict=True):
                    samples.insert(place, torch.tensor(ids))
        with new_entry(folder) as draft:
            draft.write("tokens", {"rows": torch.stack(samples)})
        yield from samples


def _tell_time(runner: Runner, pieces: int, new_tokens: int, prompt_tokens: int) -> None:
    reads = new_tokens * math.ceil(pieces / _width(runner, pieces, new_tokens + prompt_tokens))
    layers = runner.structure.block_layers
    read_bytes = reads * sum(layer.weights * layer.float_size for layer in layers)
    active = sum(layer.weights for layer in layers if layer.counts_as_active(top_k(runner.text_config)))
    flops = USUAL_FLOPS["cpu" if runner.device.type == "cpu" else "accelerator"]
    seconds = read_bytes / DISK_BYTES_A_SECOND + 2 * active * pieces * (new_tokens + prompt_tokens) / flops
    note(
        f"The model writes calibration text, and reads its offloaded weights {reads} times for that. It will take "
        f"about {timedelta(seconds=math.ceil(seconds))}. It writes only short pieces, so a dataset would calibrate "
        "better, and sooner."
    )


def _excerpts(samples: Sequence[Tensor], encoder: Encoder, most: int, length: int, seed: int) -> list[list[int]]:
    """Cuts prompts from random places in the user's text.

    Text generated from the package's prompts alone would dilute the user's kind of text.
    """
    ids = [token for sample in samples for token in sample[len(encoder.bos) :].tolist()]
    starts = length * uniforms(seed, EXCERPTS, 0, len(ids) // length).argsort()[:most]
    return [encoder.with_bos(ids[start : start + length]) for start in starts.tolist()]


def _alternating(excerpts: list[list[int]], prompts: list[list[int]], pieces: int) -> list[list[int]]:
    """Interleaves excerpts and prompts. The prompts repeat until there are `pieces`, so no excerpt is used twice."""
    repeated = itertools.islice(itertools.cycle(prompts), max(len(prompts), pieces))
    return [prompt for pair in itertools.zip_longest(excerpts, repeated) for prompt in pair if prompt]


def reasoning_prompts(encoder: Encoder) -> list[list[int]]:
    """Returns problems to solve if the chat template supports reasoning, and tool requests if it supports tools."""
    template = str(encoder.tokenizer.chat_template or "")
    prompts = []
    for record in packaged_lines("reasoning_prompts.jsonl"):
        chat = Conversation(record["messages"], record.get("tools"), thinks=True)
        if re.search("tools" if chat.tools else "think|reasoning", template):
            with suppress(MixqError):  # a template may want tools in a form of its own
                prompts.append(encoder.encode(chat, as_prompt=True))
    return prompts


def _write(
    shell: ModelShell,
    group: ProcessGroup,
    advance: Advance,
    seed: int,
    prefills: bool,
    prompts: list[list[int]],
    numbers: Sequence[int],
    length: int,
    purpose: int,
) -> list[list[int]]:
    """Generates a piece for each of `numbers`: its prompt, continued for `length` steps.

    With `prefills`, whole prompts are read at once. Otherwise all are cut to the shortest, and the rest of each is fed
    a token at a time, so that attention needs no padding or mask.
    """
    runner = shell.runner
    numbers = group.shard(numbers)
    pick = max if prefills else min
    prefix_length = pick(map(len, prompts))
    width = _width(runner, len(numbers), length + prefix_length)
    pieces: list[list[int]] = []
    while batch := numbers[len(pieces) : len(pieces) + width]:
        whole = [prompts[number % len(prompts)] for number in batch]
        starts = [prompt[:prefix_length] for prompt in whole]
        # A step for which the prompt has no token left gets -1, and its token is drawn.
        forced = torch.tensor(
            [(prompt[prefix_length:] + [-1] * length)[:length] for prompt in whole], device=runner.device
        )
        points = torch.stack([uniforms(seed, purpose, number, length) for number in batch])

        def choose(step: int, logits: Tensor, points: Tensor = points, forced: Tensor = forced) -> Tensor:
            advance(len(points) * group.size)
            return draw(logits.float().softmax(-1), points[:, step]).where(forced[:, step] < 0, forced[:, step])

        try:
            written = shell.generate(starts, length, choose).tolist()
        except (MemoryError, RuntimeError) as error:
            if width == 1 or not is_out_of_memory(error):
                raise
            width //= 2
        else:
            pieces += [start + rest for start, rest in zip(starts, written, strict=True)]
    return group.unshard(pieces)


def _width(runner: Runner, numbers: int, length: int) -> int:
    """Returns how many pieces to generate at once.

    If weights are offloaded, that is as many as fit in memory, since each batch reads the weights again.
    """
    blocks = runner.structure.blocks
    cached = sum(2 * min(layer.rows for layer in layers if layer.role != "router") for layers in blocks if layers)
    widest = max(layer.rows for layers in blocks for layer in layers)
    piece_bytes = runner.dtype.itemsize * (length * (cached + 2 * widest) + 4 * runner.text_config.vocab_size)
    fitting = max(1, free_bytes(runner.device) // _FREE_SHARE // piece_bytes)
    enough = _HOST_WIDTH if runner.device.type == "cpu" else _ACCELERATOR_WIDTH
    batches = 1 if runner.fetches_weights else max(round(numbers / enough), 1)
    return min(fitting, max(math.ceil(numbers / batches), 1))
