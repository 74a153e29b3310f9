"""Scales a block's channels before it is rounded, as in AWQ.

The layers that read a channel are multiplied by a factor, and the module that produces it is divided by the same.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.materialize import set_parameter, storable
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.usage import probe_ids
from hf_mixq.quant import Scheme
from hf_mixq.quant.scaling import column_scales
from hf_mixq.stages.calibration.statistics import Statistics

# A scaling is tested by running the block with trial factors. They are powers of two, which add no rounding error. They
# go up to 2⁶, which is enough to run into any clamp on an activation.
_PROBE_OCTAVES = 7
_TOLERANCE = 0.02
_MOST_INPUT_SHARE = 4.0


@dataclass(frozen=True)
class Site:
    """Describes one place to scale channels: `readers` are multiplied by the scales, and `producer` is divided by them.

    The names are relative to the block.
    """

    producer: str
    readers: tuple[str, ...]
    first_row: int = 0  # an up projection may be the second half of a matrix
    offset: float = 0.0  # some norms multiply by one plus their weight

    def apply(self, block: nn.Module, scales: Tensor) -> dict[str, Tensor]:
        """Divides the producer by `scales` and multiplies the readers by them. Returns the changed norm or bias."""
        module = block.get_submodule(self.producer)
        rows = slice(self.first_row, self.first_row + len(scales))
        weight = module.get_parameter("weight").to(torch.float32, copy=True)
        changed = {}
        if weight.ndim == 1:
            changed["weight"] = storable((weight + self.offset) / scales - self.offset)
            # Storing rounds the norm's weight, so the readers take the factors that it really changed by.
            scales = ((weight + self.offset) / (changed["weight"] + self.offset)).nan_to_num(1.0, 1.0, 1.0)
        else:
            weight[rows] /= scales[:, None]
            set_parameter(module, "weight", weight)
        bias = getattr(module, "bias", None)
        if bias is not None:
            changed["bias"] = bias.to(torch.float32, copy=True)
            changed["bias"][rows] = storable(bias[rows] / scales)
        for name, vector in changed.items():
            set_parameter(module, name, vector)
        for reader in map(block.get_submodule, self.readers):
            set_parameter(reader, "weight", reader.get_parameter("weight") * scales)
        return {f"{self.producer}.{name}": vector for name, vector in changed.items()}


class ChannelScaler:
    """Finds and applies each block's channel scales, and must be given every block in order.

    It uses a `Site` only if a test run shows that the block gives the same output with it.
    """

    def __init__(self, runner: Runner, schemes: Mapping[str, Scheme], vectors: Collection[str]) -> None:
        """`vectors` are the norms' weights and the biases that may change."""
        self.runner = runner
        self.structure = runner.structure
        self.schemes = schemes
        self.vectors = vectors
        self._probe = runner.enter([probe_ids(runner.text_config.vocab_size, runner.context)])

    def sites(self, index: int, block: nn.Module, stages: Sequence[tuple[str, ...]]) -> list[Site]:
        """Returns, for each of `stages`, the first `Site` that leaves the block's output unchanged, if there is one.

        Each of `stages` names a group of layers that read one input.
        """
        prefix = self.structure.block_name(index)
        before = self._probe.fork()
        self._probe.advance(block, index)
        sites: list[Site] = []
        for readers in stages:
            if all(f"{prefix}.{name}" in self.schemes for name in readers):
                candidates = self._candidates(index, block, readers)
                first = next((site for site in candidates if self._holds(site, block, index, before)), None)
                if first:
                    sites.append(first)
        return sites

    def _candidates(self, index: int, block: nn.Module, readers: tuple[str, ...]) -> Iterator[Site]:
        layers = {self.structure.local_name(layer.name): layer for layer in self.structure.by_block[index]}
        first = layers[readers[0]]
        prefix = self.structure.block_name(index)

        def is_free(name: str) -> bool:
            return getattr(block.get_submodule(name), "bias", None) is None or f"{prefix}.{name}.bias" in self.vectors

        # The value projection is never scaled as a producer: other blocks may read its output from the KV cache, which
        # a test run of one block would not show.
        for name, layer in layers.items() if first.role == "mlp.down" else ():
            is_producer = layer.role in ("mlp.up", "mlp.gate") and layer.rows % first.columns == 0
            if is_producer and layer.name in self.schemes and is_free(name):
                for start in reversed(range(0, layer.rows, first.columns)):
                    yield Site(name, readers, start)
        # A layer that text never runs through may read a norm too, which the test run would not show. So norms are
        # scaled only in a block where no layer has to stay float.
        if not any(layer.float_reason for layer in layers.values()):
            for key, vector in block.named_parameters():
                name, _, part = key.rpartition(".")
                is_norm = part == "weight" and f"{prefix}.{key}" in self.vectors
                if is_norm and len(vector) == first.columns and is_free(name):
                    yield Site(name, readers)
                    yield Site(name, readers, offset=1.0)

    def _holds(self, site: Site, block: nn.Module, index: int, before: HiddenStates) -> bool:
        device = self.runner.devices[index]
        changed = self.runner.materializer(index)(block)
        columns = block.get_parameter(f"{site.readers[0]}.weight").shape[1]
        site.apply(changed, 0.5 ** (torch.arange(columns, device=device) % _PROBE_OCTAVES))
        given, expected = (stream.hidden[0].get().to(device).float() for stream in (before, self._probe))
        misfits = (before.fork().run(changed, index, 0) - expected).norm(dim=-1) / (expected - given).norm(dim=-1)
        # Only most tokens must match, since a router may pick another expert for a token where two nearly tie.
        return bool((misfits < _TOLERANCE).float().mean() > 0.75)

    def scale(
        self, index: int, block: nn.Module, sites: Sequence[Site], statistics: Mapping[str, Statistics]
    ) -> dict[str, Tensor]:
        """Scales the channels of a working copy. Returns the changed norms and biases, by their names in the model."""
        prefix = self.structure.block_name(index)
        changed: dict[str, Tensor] = {}
        # All scales are found before any is applied, since the statistics are those of the block as it was.
        found = {site: self._scales(prefix, block, site.readers, statistics) for site in sites}
        for site, scales in found.items():
            if scales is not None:
                changed |= site.apply(block, scales)
        return {f"{prefix}.{name}": vector.cpu() for name, vector in changed.items()}

    def _scales(
        self, prefix: str, block: nn.Module, readers: Sequence[str], statistics: Mapping[str, Statistics]
    ) -> Tensor | None:
        schemes = [self.schemes[f"{prefix}.{name}"] for name in readers]
        rows = []
        for name, scheme in zip(readers, schemes, strict=True):
            sums = statistics[f"{prefix}.{name}"]
            if sums.output_energy is None or sums.column_importance is None or sums.input_squares is None:
                return None
            columns = sums.column_importance
            squares = sums.input_squares
            squared_step = 4.0**-scheme.bits
            rows.append(sums.output_energy * squared_step * (1 if sums.row_discount is None else sums.row_discount))
        size = max(scheme.scaled_together(len(columns)) for scheme in schemes)
        if size == 1:
            return None
        weight = torch.cat([block.get_parameter(f"{name}.weight").float() for name in readers])
        inputs = None
        if any(scheme.inputs for scheme in schemes):
            # Rounding the inputs costs about as much as rounding the weights would without GPTQ's compensation.
            share = float(squares.sum() / columns.sum())
            inputs = (squares.to(weight.device), min(max(share, 1), _MOST_INPUT_SHARE))
        scales = column_scales(weight, torch.cat(rows).to(weight.device), columns.to(weight.device), size, inputs)
        # No channel's scaled activations may exceed the largest channel's, so that a model that ran in fp16 still does.
        return None if scales is None else scales.maximum((squares / squares.max()).sqrt().nan_to_num().to(scales))
