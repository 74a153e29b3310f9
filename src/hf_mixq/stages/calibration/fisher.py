"""The backward pass: how much the model's own predictions depend on each layer's outputs.

It starts from probes: the loss's gradients at the logits, for labels drawn at random from the model. The squared
gradients then estimate the Fisher matrix, which is the curvature of the KL. The pass runs a block at a time from stored
inputs, so each block's weights are read once.
"""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from hf_mixq.hf.data.sample import extras_of, has_images
from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.finite import require_all_finite
from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.offload import read_tensor
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.model.tracing import StageTracer
from hf_mixq.quant import Layer
from hf_mixq.quant.activations import INPUT_TYPES
from hf_mixq.quant.layer import TOWER
from hf_mixq.stages.calibration.compensation import Discounts, Fold, validated_shares
from hf_mixq.stages.calibration.imatrix import Sums, batch_shape
from hf_mixq.stages.calibration.resume import MeasuringState
from hf_mixq.stages.calibration.rng import PROBES, logit_probes, uniforms
from hf_mixq.stages.calibration.statistics import part_name
from hf_mixq.stages.calibration.tallies import ExpertsTally, Tally, TextTally, TowerTally
from hf_mixq.utils import ProcessGroup, track

_MOST_COUPLED_ROWS = 1024
# Some embedding rows are zero, so a row's norm counts as at least the mean norm divided by this.
_SHORTEST_ROW = 16


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    samples: Sequence[int]
    fold: Fold | None


def _fisher_fields(rows: int, columns: int, batch: tuple[int, ...] = ()) -> dict[str, tuple[int, ...]]:
    return {"gradient_tokens": batch, "output_energy": (*batch, rows), "weighted_inputs": (*batch, columns)}


def _covariance_shape(layer: Layer) -> tuple[int, int, int] | None:
    # Each inner channel of an MLP has its own gate, which leaves the channels' gradients all but uncorrelated. So gate
    # and up projections get no covariance.
    if layer.role in ("mlp.gate", "mlp.up", "router") or (layer.expert_group and layer.role != "expert.down"):
        return None
    size = max(size for size in range(1, _MOST_COUPLED_ROWS + 1) if layer.rows % size == 0)
    return (layer.rows // size, size, size) if size >= 32 else None


class BackwardPass:
    def __init__(
        self,
        runner: Runner,
        batches: Sequence[Batch],
        for_gptq: bool,
        group: ProcessGroup,
        num_samples: int,
        input_types: Sequence[int],
    ) -> None:
        self.input_types = input_types
        self.runner = runner
        self.batches = batches
        self.for_gptq = for_gptq
        self.group = group
        fitted = sum(group.gather(sum(len(batch.samples) for batch in batches if batch.fold is Fold.FIT)))
        self.fitted_share = fitted / num_samples
        counts = group.gather([(batch.ids.numel(), len(batch.samples)) for batch in batches])
        self._tokens, samples = map(sum, zip(*itertools.chain(*counts), strict=True))
        self._rounding_tokens = self._tokens * num_samples // samples
        self._gradients: list[CachedTensor] = []
        self._shared_gradients: dict[int, Tensor] = {}  # by the id of a tensor that one block left for another
        self._tracer = StageTracer()

    def run(self, entering: list[HiddenStates], seed: int, forward: Sums, state: MeasuringState) -> None:
        """Runs the backward pass, and writes each block's sums to `state`, then those of the embedding and the head.

        A block's sums are joined with its sums from the `forward` pass. `entering` holds the hidden states at each
        block's input and at the last block's output, and is emptied on the way.
        """
        structure = self.runner.structure
        after = entering.pop()
        if not state.is_replaying:
            is_text = structure.task == Task.TEXT
            state.write("head", {structure.head: self._head(after, seed)} if is_text else self._outputs(after, seed))
        for index in track(range(structure.depth - 1, -1, -1), "Measuring gradients"):
            before = entering.pop()
            if not state.is_replaying:
                block_sums = self._block(index, before, after)
                state.write(
                    part_name(index), {name: forward.pop(name, {}) | fields for name, fields in block_sums.items()}
                )
            state.end_step(self._gradients, self.runner.store, is_complete=not self._shared_gradients)
            after = before
        embeddings = state.read("head")
        if any(layer.name == structure.embedding for layer in structure.by_block[None]):
            embeddings[structure.embedding] = self._embedding(after)
        state.write(part_name(None), embeddings | self._towers())

    def _head(self, final: HiddenStates, seed: int) -> dict[str, Tensor]:
        with self.runner.shell() as shell:
            rows, columns = shell.head.get_parameter("weight").shape
            sizes = _fisher_fields(rows, columns) | {"hessian": (columns, columns), "input_errors": (len(INPUT_TYPES),)}
            tally = Tally(sizes, self.runner.device, self.input_types)
            tally.watch(shell.head)
            for batch, cached in zip(track(self.batches, "Probing the head"), final.hidden, strict=True):
                tally.fold = batch.fold
                hidden = cached.get().to(self.runner.device)
                length = batch.ids.shape[1]
                points = torch.cat([uniforms(seed, PROBES, sample, length) for sample in batch.samples])
                points = points.to(self.runner.device)
                gradient = torch.empty_like(hidden).flatten(0, 1)
                counted = self.runner.predicting(batch.ids).to(self.runner.device) if extras_of(batch.ids) else None
                for span in shell.slices(len(points)):
                    with torch.enable_grad():
                        leaf = hidden.flatten(0, 1)[span].detach().requires_grad_()
                        logits = shell.logits(leaf)
                    probes = logit_probes(logits.detach().softmax(-1), points[span])
                    probes = probes if counted is None else probes.mul_(counted[span, None])
                    gradient[span] = torch.autograd.grad(logits, leaf, probes)[0]
                self._gradients.append(self.runner.store.put(gradient.view_as(hidden)))
        require_all_finite((self.runner.structure.head, "activations", cached.get()) for cached in self._gradients)
        return self._with_discount(tally)

    def _outputs(self, final: HiddenStates, seed: int) -> Sums:
        """Starts the backward pass for a model that outputs an embedding or a score for each text.

        The gradient at that output is set to random signs, so the squared gradients estimate the curvature of half the
        output's squared error. For embeddings of length 1, half the squared error is one minus the cosine similarity.
        """
        with self.runner.shell() as shell:
            for batch, cached in zip(track(self.batches, "Probing the outputs"), final.hidden, strict=True):
                with torch.enable_grad():
                    leaf = cached.get().detach().to(self.runner.device).requires_grad_()
                    outputs = shell.outputs(leaf, batch.ids)
                points = torch.stack([uniforms(seed, PROBES, sample, outputs.shape[1]) for sample in batch.samples])
                signs = torch.where(points < 0.5, -1.0, 1.0).to(outputs)
                self._gradients.append(self.runner.store.put(torch.autograd.grad(outputs, leaf, signs)[0]))
        return {}

    def _embedding(self, first: HiddenStates) -> dict[str, Tensor]:
        """Returns the embedding table's sums. Each token has a row, whose error enters at the first block's input.

        A norm layer makes the gradient of a short row large, but that row's rounding errors are small. So gradients and
        errors are both taken relative to the row's length. Otherwise the gradients of short, frequent rows would be
        multiplied by the errors of long, rare ones.
        """
        table = read_tensor(self.runner.model.get_submodule(self.runner.structure.embedding), "weight")
        device = self.runner.device
        counts = torch.zeros(len(table))
        # A model may scale the rows that it looks up. The ratio of these two sums is that factor, by least squares.
        fit = torch.zeros(2, device=device)
        tally = Tally({"hessian": (table.shape[1], table.shape[1])}, device)
        for batch, cached, gradient in zip(self.batches, first.hidden, self._gradients, strict=True):
            counts += batch.ids.flatten().bincount(minlength=len(table))
            rows = table[batch.ids.to(table.device)].to(device).float()
            hidden = cached.get().to(device).float()
            if hidden.shape == rows.shape:
                fit += torch.stack([(hidden * rows).sum(), rows.square().sum()])
                tally.fold = batch.fold
                tally.add_rows((gradient.get().to(device).float() * rows.norm(dim=-1, keepdim=True)).flatten(0, 1))
        self.group.sum(counts, fit)
        if not fit[1]:
            return {}
        lengths = torch.cat([part.float().norm(dim=-1).cpu() for part in table.split(4096)])
        # Other text has other tokens, so a row's importance comes half from its token's count, and half from an even
        # share of all counts.
        energies = (counts + counts.mean()) / lengths.clamp_min(lengths.mean() / _SHORTEST_ROW).square()
        sums = self._with_discount(tally)
        sums["hessian"] *= (fit[0] / fit[1]) ** 2 * float(energies.sum() / (2 * counts.sum()))
        return sums | {
            "gradient_tokens": counts.sum(),
            "output_energy": energies,
            "weighted_inputs": sums["hessian"].diag(),
        }

    def _towers(self) -> Sums:
        """Returns the towers' sums, by backpropagating from the first block's input into the image towers."""
        layers = [layer for layer in self.runner.structure.by_block[None] if layer.role == TOWER]
        with_images = [pair for pair in zip(self.batches, self._gradients, strict=True) if has_images(pair[0].ids)]
        if not (layers and any(self.group.gather(bool(with_images)))):
            return {}
        tallies = {
            layer.name: TowerTally(
                {**_fisher_fields(layer.rows, layer.columns), "hessian": (layer.columns,) * 2}, self.runner.device
            )
            for layer in layers
        }
        with self.runner.shell() as shell:
            shell.open_towers()
            for name, tally in tallies.items():
                shell.model.get_submodule(name).register_forward_hook(tally.hook)
            for batch, gradient in track(with_images, "Measuring towers"):
                with torch.enable_grad():
                    hidden = shell.embedded(batch.ids)
                if hidden.requires_grad:
                    hidden.backward(gradient.get().to(hidden))
        tower_sums = {name: self._with_discount(tally) for name, tally in tallies.items()}
        return {name: sums for name, sums in tower_sums.items() if sums["gradient_tokens"]}

    def _with_discount(self, tally: Tally) -> dict[str, Tensor]:
        """Returns the sums of all processes, with the share of each column's error that GPTQ leaves on other text."""
        sums = dict(tally.sums)
        hessian = sums.pop("hessian")
        self.group.sum(*sums.values())
        tokens = int(sums.get("gradient_tokens", self._tokens))
        unseen = torch.cat([hessian[:0], *tally.unseen])
        fitted_share = 1 - sum(self.group.gather(len(unseen))) / max(tokens, 1)
        shares, _, _ = validated_shares(hessian, unseen, fitted_share, self.group, tokens)
        return sums | {"hessian": hessian, "column_discount": shares}

    def _block(self, index: int, before: HiddenStates, after: HiddenStates) -> Sums:
        structure = self.runner.structure
        device = self.runner.devices[index]
        block = self.runner.open(index)
        stages = self._tracer(block, index, before) if self.for_gptq else []
        staged = {name for stage in stages for name in stage.names}
        tallies: dict[str, Tally] = {}
        is_text = structure.task == Task.TEXT
        writers: dict[str, str] = {}  # the down projection of each module of experts
        for layer, module in self.runner.matmul_modules(block, structure.by_block[index]).items():
            name = structure.local_name(layer.module_name)
            sizes = _fisher_fields(layer.rows, layer.columns, batch_shape(module))
            owner = structure.local_name(layer.expert_group or layer.module_name)
            # A model that doesn't predict tokens gets one random output gradient for each text. The covariance of its
            # gradients then has too low a rank to hold on other text.
            shape = _covariance_shape(layer) if is_text and owner in staged else None
            if shape and layer.expert_group:
                tallies[owner] = ExpertsTally({"row_covariance": shape}, device)
                writers[owner] = name
                block.get_submodule(owner).register_forward_hook(tallies[owner].hook)
            elif shape:
                sizes["row_covariance"] = shape
            if self.input_types:
                sizes["input_errors"] = (*batch_shape(module), len(INPUT_TYPES))
            tally_type = Tally if is_text and self.for_gptq else TextTally
            tallies[name] = tally_type(sizes, device, self.input_types)
            tallies[name].watch(module)

        discounts = Discounts(block, stages)
        for number, batch in enumerate(self.batches):
            discounts.fold = batch.fold
            for tally in tallies.values():
                tally.fold = batch.fold
            self._backward(block, index, number, before, after)

        sums = {name: tally.sums for name, tally in tallies.items()}
        for fields in sums.values():
            self.group.sum(*fields.values())
        prefix = structure.block_name(index)
        require_all_finite((f"{prefix}.{name}", "gradients", total) for name in sums for total in sums[name].values())
        for name, fields in sums.items():
            if "row_covariance" in fields:
                shares = tallies[name].row_shares(self.group)
                writer = sums[writers.get(name, name)]
                writer["row_discount"] = shares.expand_as(writer["output_energy"])
        estimates = discounts.finish(self.group, self.fitted_share, self._rounding_tokens)
        for name, discount, importance, overfit in estimates:
            if name in sums:
                sums[name]["column_discount"] = discount.expand_as(sums[name]["weighted_inputs"])
                if sums[name]["weighted_inputs"].ndim == 1:
                    sums[name] |= {"column_importance": importance, "overfit": overfit}
        return {f"{prefix}.{name}": fields for name, fields in sums.items()}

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
