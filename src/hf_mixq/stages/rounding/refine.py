"""Distils the float model into a rounded one's scales, norms and biases. The codes stay fixed.

It follows mlx-lm's DWQ and the second phase of EfficientQAT (Chen et al., 2024). Each block is loaded again for the
backward pass, so memory holds only one block's weights at a time, and the head's.
"""

import itertools
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.materialize import round_inputs, set_trainable, storable
from hf_mixq.hf.model.offload import read_tensor
from hf_mixq.hf.model.runner import ModelShell, Runner
from hf_mixq.hf.model.variant import Variant
from hf_mixq.hf.nn.grouped import GroupedLinear, Routes
from hf_mixq.quant import Packed, QTensor, Stack
from hf_mixq.stages.rounding.results import Rounded, RoundedModel
from hf_mixq.stages.rounding.snapshots import resumable_steps
from hf_mixq.utils import ProcessGroup, cuda_precision

# Training changes the logarithm of a factor on each scale. A layer's rate is this times its relative rounding error.
LEARNING_RATE = 0.003
# Norms and biases learn at this many times the rate. Each of their values acts on far more weights than a scale does,
# so its gradient is less noisy.
VECTOR_BOOST = 4
MOST_STEPS = 128
_BETAS = (0.9, 0.99)
_VALIDATING = 16  # one sample in this many is kept out of training, to decide whether the result is kept
_Batch = tuple[Tensor, CachedTensor]  # token ids, and the float model's last hidden states


class Student:
    """A rounded model, with a trainable factor on each scale of a dense layer, and on each norm or bias in `vectors`.

    An expert has one factor for all scales of a row, since it sees few tokens, and a large MoE has too many scales to
    train.
    """

    def __init__(self, runner: Runner, results: RoundedModel, vectors: Collection[str]) -> None:
        self.runner = runner
        structure = runner.structure
        blocks = range(structure.depth)
        self.parts = {index: results.read(index) for index in structure.by_block}
        self.vectors: dict[int | None, dict[str, Tensor]] = {index: {} for index in self.parts}
        self.factors: dict[str, list[Tensor]] = {}  # the factors' logarithms, by the name of a layer, norm or bias
        self.param_groups: list[dict[str, Any]] = []  # the same with their learning rates, as an optimizer takes them
        for index in blocks:
            part = self.parts[index]
            for stack, packed in part.stacks:
                release = stack.first.release
                if packed.scheme.trainable and not (release and release.is_held_by(packed.scheme)):
                    error = statistics.mean(part.errors[name][0] for name in stack.names)
                    if stack.is_batched:
                        params: Sequence[Tensor] = [torch.empty(len(stack.layers), stack.first.rows, 1)]
                    else:
                        params = packed.matrix().params[: packed.scheme.trainable]
                    self._train(stack.first.name, params, LEARNING_RATE * error)
        typical = statistics.median(error for part in self.parts.values() for error, _ in part.errors.values())
        for key in sorted(vectors):
            place = next((index for index in blocks if key.startswith(f"{structure.block_name(index)}.")), None)
            vector = self.parts[place].vectors.get(key, read_tensor(runner.model, key))
            self.vectors[place][key] = vector.float().cpu()
            self._train(key, [vector], LEARNING_RATE * VECTOR_BOOST * typical)

    def _train(self, name: str, params: Sequence[Tensor], rate: float) -> None:
        self.factors[name] = [torch.zeros(param.shape, requires_grad=True) for param in params]
        self.param_groups.append({"params": self.factors[name], "initial_lr": rate})

    def _matrix(self, stack: Stack, packed: Packed, device: torch.device) -> QTensor:
        matrix = packed.map(partial(Tensor.to, device=device)).matrix()
        factors = self.factors.get(stack.first.name, [])
        if stack.is_batched:
            factors = factors * matrix.scheme.trainable
        trained = (param * factor.to(device).exp() for param, factor in zip(matrix.params, factors, strict=False))
        return replace(matrix, params=(*trained, *matrix.params[len(factors) :]))

    def _vectors(self, index: int | None) -> dict[str, Tensor]:
        return {key: vector * self.factors[key][0].exp() for key, vector in self.vectors[index].items()}

    def _run_block(self, stream: HiddenStates, index: int, learning: bool, hidden: Tensor) -> Tensor:
        block = self.runner.open(index)
        if learning:
            self._make_trainable(block, index)
        else:  # Storing the scales in 16 bits can undo a small gain, so validation runs the stored values.
            self.rounded(index).apply(block, self.runner)
        return stream.calls[0][index].run(block, hidden.to(self.runner.devices[index]), stream.shared[0])

    def _make_trainable(self, block: nn.Module, index: int) -> None:
        device = self.runner.devices[index]
        self.parts[index].only(batched=True).apply(block, self.runner)
        logarithms: dict[nn.Module, Tensor] = {}  # of the factors of all experts' rows, by projection
        for stack, packed in self.parts[index].stacks:
            module = self.runner.module_of(block, stack.first)
            if not stack.is_batched:
                matrix = self._matrix(stack, packed, device)
                set_trainable(module, "weight", matrix.dequantize())
                round_inputs(module, matrix.scheme.inputs, matrix.scheme.input_scale(matrix.params))
            elif stack.first.name in self.factors:
                (factor,) = self.factors[stack.first.name]
                whole = logarithms.get(module, torch.zeros(module.get_parameter("weight").shape[:2], device=device))
                logarithms[module] = whole.index_add(0, stack.experts(device), factor[..., 0].to(device))
        # The experts' factors are applied to their outputs, so that their weights need no gradient.
        for module, whole in logarithms.items():
            module.register_forward_hook(partial(_with_scaled_rows, whole.expm1()))
        for key, vector in self._vectors(index).items():
            set_trainable(block, self.runner.structure.local_name(key), vector)

    def divergence(self, shell: ModelShell, teacher: ModelShell, batch: _Batch, learning: bool) -> float:
        """Returns one batch's KL from the float model, and backpropagates it if `learning`.

        The KL is summed over the tokens, since a mean's gradients would underflow in fp16.
        """
        ids, cached = batch
        teacher_hidden = cached.get().flatten(0, 1)
        stream = shell.enter([ids])
        counted = self.runner.predicting(ids).to(self.runner.device)
        hidden = stream.hidden[0].get()
        total = torch.zeros((), device=self.runner.device)
        with torch.set_grad_enabled(learning):
            for index in range(self.runner.structure.depth):
                run = partial(self._run_block, stream, index, learning)
                hidden = checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False)
        last = hidden.detach().requires_grad_()
        stored = self.vectors[None] | self.rounded(None).vectors
        for tokens in shell.slices(len(teacher_hidden)):
            target = teacher.logits(teacher_hidden[tokens]).log_softmax(-1)
            with torch.set_grad_enabled(learning):
                for key, vector in (self._vectors(None) if learning else stored).items():
                    set_trainable(shell.model, key, vector)
                logits = shell.logits(last.flatten(0, 1)[tokens])
            predicted = logits.detach().log_softmax(-1)
            weights = counted[tokens, None]
            # A token that the teacher rules out costs nothing. Any other NaN must reach the total, and fail validation.
            differences = (target - predicted).masked_fill_(target.isneginf(), 0)
            total += (differences * target.exp_() * weights).sum()
            if learning:
                # The KL's gradient at the logits is the student's probabilities minus the teacher's. `target` holds the
                # teacher's by now, since `exp_` changed it in place.
                logits.backward(predicted.exp_().sub_(target).mul_(weights))
        if learning and hidden.requires_grad:
            hidden.backward(last.grad)
        return float(total)

    def rounded(self, index: int | None) -> Rounded:
        """Returns one part of the model with the trained factors folded in, at the precision that is stored."""
        part = self.parts[index]
        stacks = []
        for stack, packed in part.stacks:
            if stack.first.name in self.factors:
                matrix = self._matrix(stack, packed, torch.device("cpu"))
                count = packed.scheme.trainable
                stored = (packed.scheme.stored(param[..., None]) for param in matrix.params[:count])
                packed = Packed.of(replace(matrix, params=(*stored, *matrix.params[count:])))
            stacks.append((stack, packed))
        moved = {key: storable(vector) for key, vector in self._vectors(index).items() if self.factors[key][0].any()}
        return replace(part, stacks=stacks, vectors=part.vectors | moved)


def _with_scaled_rows(growth: Tensor, module: nn.Module, args: tuple[Tensor, Routes], outputs: Tensor) -> Tensor:
    """Returns what a `GroupedLinear` would give if each of its rows of weights were multiplied by 1 + `growth`."""
    assert isinstance(module, GroupedLinear)
    experts = args[1].experts
    products = outputs if module.bias is None else outputs - module.bias[experts]
    # This uses indexing and not index_select, since on a GPU only indexing sums its gradient in the same order in every
    # run.
    return outputs + (products * growth[experts]).to(outputs.dtype)


def _with_targets(
    runner: Runner, samples: Sequence[Tensor], groups: Sequence[Sequence[int]], size: int
) -> Iterator[list[_Batch]]:
    """Splits each group of samples into batches, and pairs those with the float model's last hidden states."""
    batches = [stacked(samples, batch_indices(samples, group, size)) for group in groups]
    hidden = iter(Variant(runner).last_states(list(itertools.chain(*batches)), "Preparing to refine"))
    return ([(ids, next(hidden)) for ids in of_group] for of_group in batches)


@cuda_precision("tf32")
def refine(student: Student, samples: Sequence[Tensor], batch_size: int, group: ProcessGroup, folder: Path) -> bool:
    """Trains for one pass over the samples. Returns whether the KL fell on the samples kept out of training.

    The samples must be ones that rounding didn't see: on the text that a model was rounded on, its KL is a third of
    that on any other. A killed run goes on from its last snapshot in `folder`.
    """
    runner = student.runner
    numbers = range(len(samples))
    aside = numbers[_VALIDATING // 2 :: _VALIDATING] or numbers[-1:]
    training = [number for number in numbers if number not in aside]
    size = max(-(-len(training) // MOST_STEPS), group.size)
    groups = [aside, *(training[start : start + size] for start in range(0, len(training), size))]
    validation, *steps = _with_targets(runner, samples, list(map(group.shard, groups)), batch_size)
    if not (student.param_groups and steps):
        return False
    optimizer = torch.optim.Adam(student.param_groups, betas=_BETAS, eps=1e-12)
    with runner.shell(student.parts[None].around_blocks(runner)) as shell:
        shell.unpack_head()  # or the head would be unpacked twice for each slice of tokens
        with runner.shell() as teacher:

            def validate() -> float:
                total = sum(student.divergence(shell, teacher, batch, learning=False) for batch in validation)
                return sum(group.gather(total))

            before = validate()
            for number in resumable_steps(len(steps), optimizer, group, folder):
                for batch in steps[number]:
                    student.divergence(shell, teacher, batch, learning=True)
                for settings in optimizer.param_groups:
                    settings["lr"] = settings["initial_lr"] * (1 - number / len(steps))
                    for factor in settings["params"]:
                        if factor.grad is None:
                            factor.grad = torch.zeros_like(factor)
                        group.sum(factor.grad.nan_to_num_(0, 0, 0))
                optimizer.step()
                optimizer.zero_grad()
            return validate() < before
