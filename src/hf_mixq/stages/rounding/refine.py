"""Distils the float model into a rounded one's scales, norms and biases. The codes stay fixed.

After mlx-lm's DWQ and the second phase of EfficientQAT (Chen et al., 2024). Each block is opened anew for the backward
pass, so one block's weights are in memory at a time, beside the head.
"""

import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.internals import own_parameters
from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.materialize import round_inputs, storable
from hf_mixq.hf.model.offload import read_tensor
from hf_mixq.hf.model.runner import ModelShell, Runner
from hf_mixq.quant import Packed, QTensor, Stack
from hf_mixq.stages.rounding.results import Rounded, RoundedModel
from hf_mixq.stages.rounding.snapshots import Snapshots
from hf_mixq.utils import ProcessGroup, cuda_precision, track

LEARNING_RATE = 0.003  # times a layer's relative error, for the logarithm of a factor on each parameter
VECTOR_BOOST = 4  # each value of a vector acts on far more weights than a scale does, so its gradient is less noisy
MOST_STEPS = 128
_BETAS = (0.9, 0.99)
_VALIDATING = 16  # one sample in this many decides whether the result is kept
_Batch = tuple[Tensor, CachedTensor]  # token ids, and the float model's last hidden states


class Student:
    """A rounded model, with a trainable factor on each scale of its dense layers and on each of `vectors`."""

    def __init__(self, runner: Runner, results: RoundedModel, vectors: Collection[str]) -> None:
        self.runner, self.structure = runner, runner.structure
        self.parts = {index: results.read(index) for index in runner.structure.by_block}
        self.vectors: dict[int | None, dict[str, Tensor]] = {index: {} for index in self.parts}
        self.factors: dict[str, list[Tensor]] = {}  # logarithms, by layer or vector
        self.rates: dict[str, float] = {}
        for index in range(self.structure.depth):
            for stack, packed in self.parts[index].only(batched=False).stacks:
                self._train(stack.module_name, packed.matrix().params[: packed.scheme.trainable])
                self.rates[stack.module_name] = LEARNING_RATE * self.parts[index].errors[stack.module_name][0]
        typical = statistics.median(error for part in self.parts.values() for error, _ in part.errors.values())
        blocks = {f"{self.structure.block_name(index)}.": index for index in range(self.structure.depth)}
        for key in sorted(vectors):
            place, (owner, _, name) = next((blocks[b] for b in blocks if key.startswith(b)), None), key.rpartition(".")
            vector = self.parts[place].vectors.get(key, read_tensor(runner.model.get_submodule(owner), name))
            self.vectors[place][key], self.rates[key] = vector.float().cpu(), LEARNING_RATE * VECTOR_BOOST * typical
            self._train(key, [vector])

    def _train(self, name: str, params: Sequence[Tensor]) -> None:
        self.factors[name] = [torch.zeros(one.shape, requires_grad=True) for one in params]

    def _matrix(self, stack: Stack, packed: Packed, device: torch.device) -> QTensor:
        matrix, factors = packed.map(partial(Tensor.to, device=device)).matrix(), self.factors[stack.module_name]
        trained = (one * factor.to(device).exp() for one, factor in zip(matrix.params, factors, strict=False))
        return replace(matrix, params=(*trained, *matrix.params[len(factors) :]))

    def _vectors(self, index: int | None) -> dict[str, Tensor]:
        return {key: vector * self.factors[key][0].exp() for key, vector in self.vectors[index].items()}

    def _run_block(self, stream: HiddenStates, index: int, hidden: Tensor) -> Tensor:
        block, device = self.runner.open(index), self.runner.devices[index]
        self.parts[index].only(batched=True).apply(block, self.runner)
        for stack, packed in self.parts[index].only(batched=False).stacks:
            module, matrix = self.runner.module_of(block, stack.first), self._matrix(stack, packed, device)
            _put(module, "weight", matrix.dequantize())
            round_inputs(module, matrix.scheme.inputs, matrix.scheme.input_scale(matrix.params))
        for key, vector in self._vectors(index).items():
            _put(block, self.structure.local_name(key), vector)
        return stream.calls[0][index].run(block, hidden.to(device), stream.shared[0])

    def divergence(self, shell: ModelShell, teacher: ModelShell, batch: _Batch, learning: bool) -> float:
        """The KL, summed over the tokens: a mean's gradients would underflow in fp16."""
        ids, wanted = batch[0], batch[1].get().flatten(0, 1)
        stream, counted = shell.enter([ids]), self.runner.predicting(ids).to(self.runner.device)
        hidden, total = stream.hidden[0].get(), torch.zeros((), device=self.runner.device)
        with torch.set_grad_enabled(learning):
            for index in range(self.structure.depth):
                run = partial(self._run_block, stream, index)
                hidden = checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False)
        last = hidden.detach().requires_grad_()
        for tokens in shell.slices(len(wanted)):
            target = teacher.logits(wanted[tokens]).log_softmax(-1)
            with torch.set_grad_enabled(learning):
                for key, vector in self._vectors(None).items():
                    _put(shell.model, key, vector)
                logits = shell.logits(last.flatten(0, 1)[tokens])
            found, weights = logits.detach().log_softmax(-1), counted[tokens, None]
            total += ((target - found).nan_to_num_(0.0) * target.exp_() * weights).sum()
            if learning:
                logits.backward(found.exp_().sub_(target).mul_(weights))
        if learning and hidden.requires_grad:
            hidden.backward(last.grad)
        return float(total)

    def rounded(self, index: int | None) -> Rounded:
        """With the factors folded in, at the precision that is stored."""
        part, stacks = self.parts[index], []
        for stack, packed in part.stacks:
            if stack.module_name in self.factors:
                matrix, count = self._matrix(stack, packed, torch.device("cpu")), packed.scheme.trainable
                stored = (packed.scheme.stored(one[..., None]) for one in matrix.params[:count])
                packed = Packed.of(replace(matrix, params=(*stored, *matrix.params[count:])))
            stacks.append((stack, packed))
        moved = {key: storable(one) for key, one in self._vectors(index).items() if self.factors[key][0].any()}
        return replace(part, stacks=stacks, vectors=part.vectors | moved)


def _put(module: nn.Module, key: str, values: Tensor) -> None:
    """Unlike a parameter, the tensor keeps its way back to the factors."""
    owner, _, name = key.rpartition(".")
    parameters = own_parameters(module.get_submodule(owner))
    parameters[name] = values.to(parameters[name])


def _with_targets(
    runner: Runner, samples: Sequence[Tensor], groups: Sequence[Sequence[int]], size: int
) -> Iterator[list[_Batch]]:
    """Each group of samples as batches."""
    batches = [stacked(samples, batch_indices(samples, group, size)) for group in groups]
    with runner.shell() as shell:
        stream = shell.enter([ids for own in batches for ids in own])
    runner.run_blocks(stream, "Preparing to refine")
    hidden = iter(stream.hidden)
    return ([(ids, next(hidden)) for ids in own] for own in batches)


@cuda_precision("tf32")
def refine(student: Student, samples: Sequence[Tensor], batch_size: int, group: ProcessGroup, folder: Path) -> bool:
    """One pass over the samples. Gives whether the KL fell on those that it kept aside.

    They must be new to the model: on the text that it was rounded on, its KL is a third of that on any other.
    A killed run goes on from its last snapshot in `folder`.
    """
    runner, numbers = student.runner, range(len(samples))
    aside, training = numbers[_VALIDATING // 2 :: _VALIDATING] or numbers[-1:], list(numbers)
    training = [number for number in training if number not in aside]
    size = max(-(-len(training) // MOST_STEPS), group.size)
    groups = [aside, *(training[start : start + size] for start in range(0, len(training), size))]
    validation, *steps = _with_targets(runner, samples, list(map(group.shard, groups)), batch_size)
    settings = [{"params": factors, "lr": student.rates[name]} for name, factors in student.factors.items() if factors]
    if not (settings and steps):
        return False
    optimizer = torch.optim.Adam(settings, betas=_BETAS, eps=1e-12)
    rates, snapshots = [own["lr"] for own in optimizer.param_groups], Snapshots(folder, optimizer, group)
    with ExitStack() as shells:
        shell = shells.enter_context(runner.shell(student.parts[None].around_blocks(runner)))
        shell.unpack_head()  # once, and not twice for each slice of tokens
        divergence = partial(student.divergence, shell, shells.enter_context(runner.shell()))

        def validate() -> float:
            return sum(group.gather(sum(divergence(batch, learning=False) for batch in validation)))

        before = validate()
        for number in track(range(snapshots.restore(), len(steps)), "Refining"):
            for own, rate in zip(optimizer.param_groups, rates, strict=True):
                own["lr"] = rate * (1 - number / len(steps))
            for batch in steps[number]:
                divergence(batch, learning=True)
            for factor in (factor for factors in student.factors.values() for factor in factors):
                factor.grad = torch.zeros_like(factor) if factor.grad is None else factor.grad.nan_to_num_(0, 0, 0)
                group.sum(factor.grad)
            optimizer.step()
            optimizer.zero_grad()
            snapshots.save(number + 1)
        return validate() < before
