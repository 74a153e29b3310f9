"""Distils the float model into a rounded one's scales, norms and biases. The codes stay fixed.

It follows mlx-lm's DWQ and the second phase of EfficientQAT (Chen et al., 2024). Each block is loaded again for the
backward pass, so memory holds only one block's weights at a time, and the head's.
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
from hf_mixq.hf.nn.grouped import GroupedLinear, Routes
from hf_mixq.quant import Packed, QTensor, Stack
from hf_mixq.stages.rounding.results import Rounded, RoundedModel
from hf_mixq.stages.rounding.snapshots import Snapshots
from hf_mixq.utils import ProcessGroup, cuda_precision, track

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
        self.structure = runner.structure
        self.parts = {index: results.read(index) for index in runner.structure.by_block}
        self.vectors: dict[int | None, dict[str, Tensor]] = {index: {} for index in self.parts}
        self.factors: dict[str, list[Tensor]] = {}  # the factors' logarithms, by the name of a layer, norm or bias
        self.rates: dict[str, float] = {}
        for index in range(self.structure.depth):
            for stack, packed in self.parts[index].only(batched=False).stacks:
                self._train(stack.module_name, packed.matrix().params[: packed.scheme.trainable])
                self.rates[stack.module_name] = LEARNING_RATE * self.parts[index].errors[stack.module_name][0]
            for stack, packed in self.parts[index].only(batched=True).stacks:
                name = stack.first.name
                if packed.scheme.trainable:
                    self._train(name, [torch.empty(len(stack.layers), stack.first.rows, 1)])
                    errors = (self.parts[index].errors[expert][0] for expert in stack.names)
                    self.rates[name] = LEARNING_RATE * statistics.mean(errors)
        typical = statistics.median(error for part in self.parts.values() for error, _ in part.errors.values())
        blocks = {f"{self.structure.block_name(index)}.": index for index in range(self.structure.depth)}
        for key in sorted(vectors):
            place = next((blocks[prefix] for prefix in blocks if key.startswith(prefix)), None)
            owner, _, name = key.rpartition(".")
            vector = self.parts[place].vectors.get(key, read_tensor(runner.model.get_submodule(owner), name))
            self.vectors[place][key] = vector.float().cpu()
            self.rates[key] = LEARNING_RATE * VECTOR_BOOST * typical
            self._train(key, [vector])

    def _train(self, name: str, params: Sequence[Tensor]) -> None:
        self.factors[name] = [torch.zeros(param.shape, requires_grad=True) for param in params]

    def _matrix(self, stack: Stack, packed: Packed, device: torch.device) -> QTensor:
        matrix = packed.map(partial(Tensor.to, device=device)).matrix()
        factors = self.factors[stack.first.name]
        if stack.is_batched:
            factors = factors * matrix.scheme.trainable
        trained = (param * factor.to(device).exp() for param, factor in zip(matrix.params, factors, strict=False))
        return replace(matrix, params=(*trained, *matrix.params[len(factors) :]))

    def _vectors(self, index: int | None) -> dict[str, Tensor]:
        return {key: vector * self.factors[key][0].exp() for key, vector in self.vectors[index].items()}

    def _scale_experts(self, block: nn.Module, index: int) -> None:
        """Applies the rows' factors to the experts' outputs, so that their weights need no gradient."""
        logarithms: dict[nn.Module, Tensor] = {}
        for stack, _ in self.parts[index].only(batched=True).stacks:
            for factor in self.factors.get(stack.first.name, ()):
                module = self.runner.module_of(block, stack.first)
                weight = module.get_parameter("weight")
                device = weight.device
                whole = logarithms.get(module, torch.zeros(weight.shape[:2], device=device))
                logarithms[module] = whole.index_add(0, stack.experts(device), factor[..., 0].to(device))
        for module, whole in logarithms.items():
            module.register_forward_hook(partial(_with_scaled_rows, whole.expm1()))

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
        self._scale_experts(block, index)
        for stack, packed in self.parts[index].only(batched=False).stacks:
            module = self.runner.module_of(block, stack.first)
            matrix = self._matrix(stack, packed, device)
            _put(module, "weight", matrix.dequantize())
            round_inputs(module, matrix.scheme.inputs, matrix.scheme.input_scale(matrix.params))
        for key, vector in self._vectors(index).items():
            _put(block, self.structure.local_name(key), vector)

    def divergence(self, shell: ModelShell, teacher: ModelShell, batch: _Batch, learning: bool) -> float:
        """Returns one batch's KL from the float model, and backpropagates it if `learning`.

        The KL is summed over the tokens, since a mean's gradients would underflow in fp16.
        """
        ids = batch[0]
        teacher_hidden = batch[1].get().flatten(0, 1)
        stream = shell.enter([ids])
        counted = self.runner.predicting(ids).to(self.runner.device)
        hidden = stream.hidden[0].get()
        total = torch.zeros((), device=self.runner.device)
        with torch.set_grad_enabled(learning):
            for index in range(self.structure.depth):
                run = partial(self._run_block, stream, index, learning)
                hidden = checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False)
        last = hidden.detach().requires_grad_()
        stored = self.rounded(None).vectors
        for tokens in shell.slices(len(teacher_hidden)):
            target = teacher.logits(teacher_hidden[tokens]).log_softmax(-1)
            with torch.set_grad_enabled(learning):
                for key, vector in self._vectors(None).items():
                    _put(shell.model, key, vector if learning else stored.get(key, self.vectors[None][key]))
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


def _put(module: nn.Module, key: str, values: Tensor) -> None:
    """Replaces a parameter with a plain tensor, since a new nn.Parameter would cut the gradients off the factors."""
    owner, _, name = key.rpartition(".")
    parameters = own_parameters(module.get_submodule(owner))
    parameters[name] = values.to(parameters[name])


def _with_targets(
    runner: Runner, samples: Sequence[Tensor], groups: Sequence[Sequence[int]], size: int
) -> Iterator[list[_Batch]]:
    """Splits each group of samples into batches, and pairs those with the float model's last hidden states."""
    batches = [stacked(samples, batch_indices(samples, group, size)) for group in groups]
    with runner.shell() as shell:
        stream = shell.enter([ids for of_group in batches for ids in of_group])
    runner.run_blocks(stream, "Preparing to refine")
    hidden = iter(stream.hidden)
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
    settings = [{"params": factors, "lr": student.rates[name]} for name, factors in student.factors.items() if factors]
    if not (settings and steps):
        return False
    optimizer = torch.optim.Adam(settings, betas=_BETAS, eps=1e-12)
    rates = [param_group["lr"] for param_group in optimizer.param_groups]
    snapshots = Snapshots(folder, optimizer, group)
    with ExitStack() as shells:
        shell = shells.enter_context(runner.shell(student.parts[None].around_blocks(runner)))
        shell.unpack_head()  # or the head would be unpacked twice for each slice of tokens
        divergence = partial(student.divergence, shell, shells.enter_context(runner.shell()))

        def validate() -> float:
            return sum(group.gather(sum(divergence(batch, learning=False) for batch in validation)))

        before = validate()
        for number in track(range(snapshots.restore(), len(steps)), "Refining"):
            for param_group, rate in zip(optimizer.param_groups, rates, strict=True):
                param_group["lr"] = rate * (1 - number / len(steps))
            for batch in steps[number]:
                divergence(batch, learning=True)
            for factor in (factor for factors in student.factors.values() for factor in factors):
                factor.grad = torch.zeros_like(factor) if factor.grad is None else factor.grad.nan_to_num_(0, 0, 0)
                group.sum(factor.grad)
            optimizer.step()
            optimizer.zero_grad()
            snapshots.save(number + 1)
        return validate() < before
