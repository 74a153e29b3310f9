"""Scales a block's channels before it is rounded. What produces a channel is divided by what its readers gain."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.materialize import Materializer, set_parameter, storable
from hf_mixq.hf.model.probe import probe_ids
from hf_mixq.hf.model.runner import Runner
from hf_mixq.quant import Layer, Scheme
from hf_mixq.quant.scaling import column_scales
from hf_mixq.stages.calibration.statistics import Statistics

_PROBE_OCTAVES = 7  # factors this large reach any clamp on an activation, and powers of two round nothing
_TOLERANCE = 0.02
_MOST_INPUT_SHARE = 4.0


@dataclass(frozen=True)
class Fold:
    """One way in which a module may produce the input of some layers. Names are within the block."""

    producer: str
    readers: tuple[str, ...]
    first_row: int = 0  # an up projection may be the second half of a matrix
    offset: float = 0.0  # some norms multiply by one plus their weight

    def apply(self, block: nn.Module, scales: Tensor) -> dict[str, Tensor]:
        """Gives the vectors that it changed."""
        module, rows = block.get_submodule(self.producer), slice(self.first_row, self.first_row + len(scales))
        weight, changed = module.get_parameter("weight").to(torch.float32, copy=True), {}
        if weight.ndim == 1:
            changed["weight"] = storable((weight + self.offset) / scales - self.offset)
            scales = ((weight + self.offset) / (changed["weight"] + self.offset)).nan_to_num(1.0, 1.0, 1.0)
        else:
            weight[rows] /= scales[:, None]
            set_parameter(module, "weight", weight)
        if (bias := getattr(module, "bias", None)) is not None:
            changed["bias"] = bias.to(torch.float32, copy=True)
            changed["bias"][rows] = storable(bias[rows] / scales)
        for name, vector in changed.items():
            set_parameter(module, name, vector)
        for reader in map(block.get_submodule, self.readers):
            set_parameter(reader, "weight", reader.get_parameter("weight") * scales)
        return {f"{self.producer}.{name}": vector for name, vector in changed.items()}


class ChannelScaler:
    """Takes every block in order. A fold is used only where the block's own code gives the same output with it."""

    def __init__(self, runner: Runner, schemes: Mapping[str, Scheme], vectors: Collection[str]) -> None:
        """`vectors` are the norms' weights and the biases that may change."""
        self.runner, self.structure, self.schemes, self.vectors = runner, runner.structure, schemes, vectors
        with runner.shell() as shell:
            self._probe = shell.enter([probe_ids(runner.text_config.vocab_size, runner.context)])

    def folds(self, index: int, block: nn.Module, stages: Sequence[Sequence[str]]) -> list[Fold]:
        """`stages` are the groups of layers that read one input."""
        layers = {self.structure.local_name(layer.name): layer for layer in self.structure.by_block[index]}
        before = self._probe.fork()
        self._probe.advance(block, index)
        found = []
        for names in stages:
            if all(name in layers and layers[name].name in self.schemes for name in names):
                candidates = self._candidates(index, block, tuple(names), layers)
                found.append(next((one for one in candidates if self._holds(one, block, index, before)), None))
        return list(filter(None, found))

    def _candidates(
        self, index: int, block: nn.Module, readers: tuple[str, ...], layers: Mapping[str, Layer]
    ) -> Iterator[Fold]:
        first, prefix = layers[readers[0]], self.structure.block_name(index)

        def is_free(name: str) -> bool:
            return getattr(block.get_submodule(name), "bias", None) is None or f"{prefix}.{name}.bias" in self.vectors

        # Not values, which other blocks may read from the cache, where no probe of one block would show it.
        for name, layer in layers.items() if first.role == "mlp.down" else ():
            if layer.role in ("mlp.up", "mlp.gate") and layer.name in self.schemes and is_free(name):
                starts = range(0, layer.rows, first.columns) if layer.rows % first.columns == 0 else range(0)
                yield from (Fold(name, readers, start) for start in reversed(starts))
        # A layer that text doesn't reach may read a norm too, unseen by the probe.
        if not any(layer.float_reason for layer in layers.values()):
            for key, vector in block.named_parameters():
                name, _, part = key.rpartition(".")
                if part == "weight" and f"{prefix}.{key}" in self.vectors and len(vector) == first.columns:
                    yield from (Fold(name, readers, 0, offset) for offset in (0.0, 1.0) if is_free(name))

    def _holds(self, fold: Fold, block: nn.Module, index: int, before: HiddenStates) -> bool:
        changed = Materializer(device := self.runner.devices[index], self.runner.dtype)(block)
        columns = block.get_parameter(f"{fold.readers[0]}.weight").shape[1]
        fold.apply(changed, 0.5 ** (torch.arange(columns, device=device) % _PROBE_OCTAVES))
        given, expected = (stream.hidden[0].get().to(device).float() for stream in (before, self._probe))
        misfits = (before.fork().run(changed, index, 0) - expected).norm(dim=-1) / (expected - given).norm(dim=-1)
        return bool((misfits < _TOLERANCE).float().mean() > 0.75)  # a router's near tie may go the other way

    def scale(
        self, index: int, block: nn.Module, folds: Sequence[Fold], statistics: Mapping[str, Statistics]
    ) -> dict[str, Tensor]:
        """Changes a working copy. Gives the vectors that changed, by their names in the model."""
        prefix, changed = self.structure.block_name(index), dict[str, Tensor]()
        # All are found first, since the statistics are those of the block as it was.
        for fold, scales in [(fold, self._scales(prefix, block, fold.readers, statistics)) for fold in folds]:
            changed |= {} if scales is None else fold.apply(block, scales)
        return {f"{prefix}.{name}": vector.cpu() for name, vector in changed.items()}

    def _scales(
        self, prefix: str, block: nn.Module, readers: Sequence[str], statistics: Mapping[str, Statistics]
    ) -> Tensor | None:
        names, rows = [f"{prefix}.{name}" for name in readers], []
        for name in names:
            own = statistics.get(name, Statistics())
            if own.output_energy is None or own.column_importance is None or own.input_squares is None:
                return None
            columns, squares, steps = own.column_importance, own.input_squares, 4.0 ** -self.schemes[name].bits
            rows.append(own.output_energy * steps * (1 if own.row_discount is None else own.row_discount))
        weight = torch.cat([block.get_parameter(f"{name}.weight").float() for name in readers])
        if (size := max(self.schemes[name].scaled_together(len(columns)) for name in names)) == 1:
            return None
        # Inputs lose about as much as weights of their type would without compensation.
        is_rounded, share = any(self.schemes[name].inputs for name in names), float(squares.sum() / columns.sum())
        inputs = (squares.to(weight.device), min(max(share, 1), _MOST_INPUT_SHARE)) if is_rounded else None
        scales = column_scales(weight, torch.cat(rows).to(weight.device), columns.to(weight.device), size, inputs)
        # No channel outgrows the largest, so that a model that ran in fp16 still does.
        return None if scales is None else scales.maximum((squares / squares.max()).sqrt().nan_to_num().to(scales))
