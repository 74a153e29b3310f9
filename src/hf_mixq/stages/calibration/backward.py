"""The backward pass: how much the model's own predictions depend on each layer's outputs.

It starts from probes: the loss's gradients at the logits, for labels drawn at random from the model. The squared
gradients then estimate the Fisher matrix, which is the curvature of the KL. The pass runs a block at a time from stored
inputs, so each block's weights are read once.
"""

import copy
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from hf_mixq.hf.data.sample import has_images
from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.finite import require_all_finite
from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.offload import read_tensor
from hf_mixq.hf.model.tracing import StageTracer
from hf_mixq.quant import Layer
from hf_mixq.quant.layer import TOWER
from hf_mixq.stages.calibration.compensation import FoldedSum, Folds, input_hessians, validated_shares
from hf_mixq.stages.calibration.resume import MeasuringState
from hf_mixq.stages.calibration.rng import PROBES, logit_probes, uniforms
from hf_mixq.stages.calibration.statistics import Sampling, Sums, part_name
from hf_mixq.stages.calibration.tallies import RowCovariance, Tally, TextTally, TowerTally
from hf_mixq.utils import track

_DISCOUNT_TOKENS = 4096  # the tokens to estimate discounts on; a quarter of the samples is used if that is more
_MOST_VALIDATION_TOKENS = 8192  # limited, since their activations are stored and not summed
_MOST_COUPLED_ROWS = 1024
# Some embedding rows are zero, so a row's norm counts as at least the mean norm divided by this.
_SHORTEST_ROW = 16


def covariance_shape(layer: Layer) -> tuple[int, int, int] | None:
    # Each inner channel of an MLP has its own gate, which leaves the channels' gradients all but uncorrelated. So gate
    # and up projections get no covariance.
    if layer.role in ("mlp.gate", "mlp.up", "router") or (layer.expert_group and layer.role != "expert.down"):
        return None
    size = max(size for size in range(1, _MOST_COUPLED_ROWS + 1) if layer.rows % size == 0)
    return (layer.rows // size, size, size) if size >= 32 else None


def _validation_fold(sampling: Sampling, count: int, processes: int) -> range:
    """Returns which of the backward pass's `count` samples are held back. Those before them are the fitted fold."""
    wanted = max(math.ceil(_DISCOUNT_TOKENS / sampling.seq_len), sampling.num_samples // 4, processes, 2)
    end = min(wanted, count)
    # A quarter is held back, but never the only sample.
    size = min(math.ceil((end - 1) / 4), math.ceil(_MOST_VALIDATION_TOKENS / sampling.seq_len))
    return range(end - size if sampling.for_gptq else end, end)


class BackwardPass:
    def __init__(self, model: FloatModel, first_round: Sequence[Tensor], sampling: Sampling, batch_size: int) -> None:
        self.runner = model.runner
        self.structure = model.structure
        self.group = model.group
        self.sampling = sampling
        self.samples = first_round[: max(sampling.gradient_samples, self.group.size)]
        validation = _validation_fold(sampling, len(self.samples), self.group.size)
        self._folds = Folds(validation)
        # Discounts are estimated for all the tokens that rounding will see, of which the fitted fold is a share.
        self._rounding_tokens = sum(map(len, self.samples)) * len(first_round) // len(self.samples)
        self._fitted_share = validation.start / len(first_round)
        mine = self.group.shard(range(len(self.samples)))
        self._numbers: list[list[int]] = []  # the samples of each of this process's batches
        for low, high in itertools.pairwise((0, validation.start, validation.stop, len(self.samples))):
            self._numbers += batch_indices(
                self.samples, (number for number in mine if low <= number < high), batch_size
            )
        self.batches = stacked(self.samples, self._numbers)
        self._gradients: list[CachedTensor] = []
        self._shared_gradients: dict[int, Tensor] = {}  # by the id of a tensor that one block left for another
        self._tracer = StageTracer()

    @property
    def predictions(self) -> int:
        """How many outputs get a gradient: one for each token that predicts, or else one for each text."""
        if not self.structure.predicts_tokens:
            return len(self.samples)
        return sum(int(self.runner.predicting(sample).sum()) for sample in self.samples)

    def run(self, entering: list[HiddenStates], forward: Sums, state: MeasuringState) -> None:
        """Runs the backward pass, and writes each block's sums to `state`, then those of the embedding and the head.

        A block's sums are joined with its sums from the `forward` pass. `entering` holds the hidden states at each
        block's input and at the last block's output, and is emptied on the way.
        """
        structure = self.structure
        after = entering.pop()
        if not state.is_replaying:
            state.write("head", self._head(after) if structure.predicts_tokens else self._outputs(after))
        for index in track(range(structure.depth)[::-1], "Measuring gradients"):
            before = entering.pop()
            if not state.is_replaying:
                sums = self._block(index, before, after)
                state.write(part_name(index), {name: forward.pop(name, {}) | fields for name, fields in sums.items()})
            state.end_step(self._gradients, self.runner.store, is_complete=not self._shared_gradients)
            after = before
        embeddings = state.read("head")
        if any(layer.name == structure.embedding for layer in structure.by_block[None]):
            embeddings[structure.embedding] = self._embedding(after)
        state.write(part_name(None), embeddings | self._towers())

    def _head(self, final: HiddenStates) -> Sums:
        device = self.runner.device
        with self.runner.shell() as shell:
            hessian = self._new_hessian(shell.head.get_parameter("weight").shape[1], self._folds)
            tally = Tally(shell.head, self.sampling.input_types, hessian)
            batches = track(self.batches, "Probing the head")
            for ids, numbers, cached in zip(batches, self._numbers, final.hidden, strict=True):
                self._folds.running = numbers[0]
                hidden = cached.get().to(device).flatten(0, 1)
                points = self._uniforms(numbers, ids.shape[1]).flatten().to(device)
                counted = self.runner.predicting(ids).to(device)
                gradient = torch.empty_like(hidden)
                for span in shell.slices(len(points)):
                    leaf = hidden[span].detach().requires_grad_()
                    with torch.enable_grad():
                        logits = shell.logits(leaf)
                    probes = logit_probes(logits.detach().softmax(-1), points[span]).mul_(counted[span, None])
                    gradient[span] = torch.autograd.grad(logits, leaf, probes)[0]
                self._gradients.append(self.runner.store.put(gradient.view(cached.shape)))
        require_all_finite((self.structure.head, "activations", cached.get()) for cached in self._gradients)
        self.group.sum(*tally.sums.values())
        return {self.structure.head: tally.sums | self._discounted(hessian, tally.sums["gradient_tokens"])}

    def _outputs(self, final: HiddenStates) -> Sums:
        """Starts the backward pass for a model that outputs an embedding or a score for each text.

        The gradient at that output is set to random signs, so the squared gradients estimate the curvature of half the
        output's squared error. For embeddings of length 1, half the squared error is one minus the cosine similarity.
        """
        with self.runner.shell() as shell:
            batches = track(self.batches, "Probing the outputs")
            for ids, numbers, cached in zip(batches, self._numbers, final.hidden, strict=True):
                leaf = cached.get().detach().to(self.runner.device).requires_grad_()
                with torch.enable_grad():
                    outputs = shell.outputs(leaf, ids)
                signs = torch.where(self._uniforms(numbers, outputs.shape[1]) < 0.5, -1.0, 1.0).to(outputs)
                self._gradients.append(self.runner.store.put(torch.autograd.grad(outputs, leaf, signs)[0]))
        return {}

    def _uniforms(self, numbers: Sequence[int], count: int) -> Tensor:
        return torch.stack([uniforms(self.sampling.seed, PROBES, number, count) for number in numbers])

    def _embedding(self, first: HiddenStates) -> dict[str, Tensor]:
        """Returns the embedding table's sums. Each token has a row, whose error enters at the first block's input.

        A norm layer makes the gradient of a short row large, but that row's rounding errors are small. So gradients and
        errors are both taken relative to the row's length. Otherwise the gradients of short, frequent rows would be
        multiplied by the errors of long, rare ones.
        """
        table = read_tensor(self.runner.model, f"{self.structure.embedding}.weight")
        device = self.runner.device
        # A model may scale the rows that it looks up. The ratio of these two sums is that factor, by least squares.
        fit = torch.zeros(2, device=device)
        hessian = self._new_hessian(table.shape[1], self._folds)
        batches = zip(self.batches, self._numbers, first.hidden, self._gradients, strict=True)
        for ids, numbers, cached, gradient in batches:
            self._folds.running = numbers[0]
            rows = table[ids.to(table.device)].to(device).float()
            if cached.shape == rows.shape:
                fit += torch.stack([(cached.get().to(rows) * rows).sum(), rows.square().sum()])
                hessian.add((gradient.get().to(rows) * rows.norm(dim=-1, keepdim=True)).flatten(0, 1))
        self.group.sum(fit)
        if not fit[1]:
            return {}
        counts = torch.cat(list(self.samples)).bincount(minlength=len(table)).float()
        lengths = torch.cat([part.float().norm(dim=-1).cpu() for part in table.split(4096)])
        # Other text has other tokens, so a row's importance comes half from its token's count, and half from an even
        # share of all counts.
        energies = (counts + counts.mean()) / lengths.clamp_min(lengths.mean() / _SHORTEST_ROW).square()
        sums = self._discounted(hessian, counts.sum())
        hessian.total *= (fit[0] / fit[1]) ** 2 * float(energies.sum() / (2 * counts.sum()))
        return sums | {"output_energy": energies, "weighted_inputs": hessian.total.diag()}

    def _towers(self) -> Sums:
        """Returns the towers' sums, by backpropagating from the first block's input into the image towers."""
        layers = [layer for layer in self.structure.by_block[None] if layer.role == TOWER]
        if not (layers and any(map(has_images, self.samples))):
            return {}
        hessians = {layer.name: self._new_hessian(layer.columns, Folds(validation=range(0))) for layer in layers}
        with self.runner.shell() as shell:
            shell.open_towers()
            sums = {name: TowerTally(shell.model.get_submodule(name), hessian=hessians[name]).sums for name in hessians}
            with_images = [pair for pair in zip(self.batches, self._gradients, strict=True) if has_images(pair[0])]
            for ids, gradient in track(with_images, "Measuring towers"):
                with torch.enable_grad():
                    hidden = shell.embedded(ids)
                if hidden.requires_grad:
                    hidden.backward(gradient.get().to(hidden))
        for name, fields in sums.items():
            self.group.sum(*fields.values())
            fields |= self._discounted(hessians[name], fields["gradient_tokens"])
        return {name: fields for name, fields in sums.items() if fields["gradient_tokens"]}

    def _new_hessian(self, columns: int, folds: Folds) -> FoldedSum:
        return FoldedSum(torch.zeros(columns, columns, device=self.runner.device), folds)

    def _discounted(self, hessian: FoldedSum, tokens: Tensor) -> dict[str, Tensor]:
        """Returns the Hessian of all processes' `tokens`, with the share of each column's error that GPTQ leaves."""
        unseen = hessian.take_unseen()
        fitted_share = 1 - sum(self.group.gather(len(unseen))) / max(int(tokens), 1)
        shares, _, _ = validated_shares(hessian.total, unseen, fitted_share, self.group, int(tokens))
        return {"gradient_tokens": tokens, "hessian": hessian.total, "column_discount": shares}

    def _block(self, index: int, before: HiddenStates, after: HiddenStates) -> Sums:
        structure = self.structure
        block = self.runner.open(index)
        stages = self._tracer(block, index, before) if self.sampling.for_gptq else []
        staged = {name for stage in stages for name in stage.names}
        is_text = structure.predicts_tokens
        tally_type = Tally if is_text and self.sampling.for_gptq else TextTally
        sums: Sums = {}
        covariances = {}
        for layer, module in self.runner.matmul_modules(block, structure.by_block[index]).items():
            name = structure.local_name(layer.module_name)
            sums[name] = tally_type(module, self.sampling.input_types).sums
            # All experts write to the output of the module that holds them, so one covariance there serves them.
            owner = structure.local_name(layer.expert_group or layer.name)
            shape = covariance_shape(layer)
            # A model that doesn't predict tokens gets one random output gradient for each text. The covariance of its
            # gradients then has too low a rank to hold on other text.
            if shape and is_text and owner in staged:
                blocks = torch.zeros(shape, device=self.runner.devices[index])
                sums.setdefault(owner, {})["row_covariance"] = blocks  # `RowCovariance` fills it in place
                covariances[name] = RowCovariance(block.get_submodule(owner), blocks, self._folds)
        hessians = input_hessians(block, stages, self._folds)

        for batch, numbers in enumerate(self._numbers):
            self._folds.running = numbers[0]
            self._backward(block, index, batch, before, after)

        for fields in sums.values():
            self.group.sum(*fields.values())
        prefix = structure.block_name(index)
        require_all_finite((f"{prefix}.{name}", "gradients", total) for name in sums for total in sums[name].values())
        for name, covariance in covariances.items():
            sums[name]["row_discount"] = covariance.row_shares(self.group).expand_as(sums[name]["output_energy"])
        for names, hessian in hessians.items():
            self._add_column_discounts([sums[name] for name in names if name in sums], hessian)
        return {f"{prefix}.{name}": fields for name, fields in sums.items()}

    def _add_column_discounts(self, readers: Sequence[dict[str, Tensor]], hessian: FoldedSum) -> None:
        """Completes the sums of the modules that read the input which `hessian` was summed over."""
        shares, variances, overfit = validated_shares(
            hessian.total, hessian.take_unseen(), self._fitted_share, self.group, self._rounding_tokens
        )
        for fields in readers:
            columns = fields["weighted_inputs"]
            # The sampled experts' inner channels are their own, so only their mean holds for the other experts.
            fields["column_discount"] = (shares if shares.ndim == 1 else shares.mean()).expand_as(columns)
            if columns.ndim == 1:
                fields |= {"column_importance": shares * variances, "overfit": overfit}

    def _backward(self, block: nn.Module, index: int, batch: int, before: HiddenStates, after: HiddenStates) -> None:
        """Backpropagates one batch through a block, from its output and from any tensors it left for later blocks."""
        device = self.runner.devices[index]
        hidden = before.hidden[batch].get().detach().to(device).requires_grad_()
        shared = copy.copy(before.shared[batch])
        handed_on = after.shared[batch] or {}
        inherited = dict(shared or {})
        originals, layout = tree_flatten(inherited)
        leaves = [tensor.detach().to(device).requires_grad_() for tensor in originals]
        if shared is not None:
            shared.update(tree_unflatten(leaves, layout))
        with torch.enable_grad():
            outputs = [before.calls[batch][index].run(block, hidden, shared)]
        gradients = [self._gradients[batch].get().to(device)]
        for key, value in (shared or {}).items():
            for fresh, stored in zip(tree_flatten(value)[0], tree_flatten(handed_on[key])[0], strict=True):
                if handed_on[key] is not inherited.get(key) and id(stored) in self._shared_gradients:
                    outputs.append(fresh)
                    gradients.append(self._shared_gradients.pop(id(stored)).to(device))
        torch.autograd.backward(outputs, gradients)
        assert hidden.grad is not None
        self._gradients[batch] = self.runner.store.put(hidden.grad)
        for original, leaf in zip(originals, leaves, strict=True):
            if leaf.grad is not None:
                self._shared_gradients[id(original)] = self._shared_gradients.get(id(original), 0) + leaf.grad.cpu()
