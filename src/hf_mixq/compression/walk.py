"""Rounds a model by a plan, block by block."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from hf_mixq.calibration.statistics import Measurement, Statistics
from hf_mixq.compression.dense import round_dense
from hf_mixq.compression.experts import ExpertRounder
from hf_mixq.compression.pairs import Twins
from hf_mixq.compression.results import Journal, Rounded
from hf_mixq.compression.tuner import tune
from hf_mixq.data.tokens import batch_indices, stacked
from hf_mixq.model.copies import Copier, set_weight
from hf_mixq.model.runner import Runner
from hf_mixq.model.stages import StagedBlock, StageTracer, require_finite
from hf_mixq.model.streams import Stream
from hf_mixq.model.surgery import packed_modules
from hf_mixq.modules.experts import Experts
from hf_mixq.progress import track
from hf_mixq.quantized import Quantized, join_rows
from hf_mixq.rounding.feedback import round_columns
from hf_mixq.rounding.grids import round_to_nearest
from hf_mixq.rounding.hessians import plan_feedback, token_emphasis
from hf_mixq.team import Team

_TABLE_WEIGHTS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Method:
    rounding: str
    measurement: Measurement | None
    seed: int = 0
    importance: Mapping[str, Tensor] = field(default_factory=dict)  # from another tool; it goes before our own


class Walk:
    def __init__(self, runner: Runner, method: Method, journal: Journal, team: Team) -> None:
        self.runner, self.survey, self.method, self.journal, self.team = runner, runner.survey, method, journal, team
        self.schemes = journal.schemes
        self._tracer = StageTracer()
        self._streams: tuple[Stream, Stream] | None = None
        self._positions: list[Tensor] = []
        self._tuned: dict[str, Quantized] | None = None

    def __iter__(self) -> Iterator[tuple[int | None, Rounded]]:
        """The embedding and the head, then each block. A block's float weights aren't read after it is given."""
        ends = self._recalled(None) or self._keep(None, self._ends())
        if self.method.rounding == "feedback" and not all(
            self.team.gather(
                self.journal.has(self.survey.depth - 1) and all(map(self.journal.has, range(self.survey.depth)))
            )
        ):
            self._start_streams(ends)
        if self.method.rounding == "autoround":
            self._tune()
        yield None, ends
        for index in track(range(self.survey.depth), "Rounding"):
            rounded = self._recalled(index)
            if rounded and self._streams:
                block = self.runner.open(index)
                self._streams[0].advance(block, index)
                self._streams[1].advance(rounded.apply(block, self.survey), index)
                del block
            yield index, rounded or self._keep(index, self._block(index))
        self._streams = None

    def _recalled(self, index: int | None) -> Rounded | None:
        rounded = self.journal.read(index)
        return rounded if all(self.team.gather(rounded is not None)) else None

    def _keep(self, index: int | None, rounded: Rounded) -> Rounded:
        self.journal.write(index, rounded)
        return (self.runner.offloaded and self.journal.read(index)) or rounded

    def _statistics(self, index: int | None) -> dict[str, Statistics]:
        measurement = self.method.measurement
        return measurement.of_block(index, self.survey.by_block[index]) if measurement else {}

    def _start_streams(self, ends: Rounded) -> None:
        assert self.method.measurement is not None
        rows = self.method.measurement.rows()
        batches = batch_indices(rows, self.team.share(range(len(rows))), self.method.measurement.batch_size)
        starts = [0, *itertools.accumulate(map(len, rows))]
        self._positions = [
            torch.cat([torch.arange(starts[row], starts[row + 1]) for row in batch]) for batch in batches
        ]
        with self.runner.trunk() as trunk:
            exact = trunk.enter(stacked(rows, batches))
        actual = exact.fork()
        if self.survey.embedding in ends.layers:
            with self.runner.trunk(packed_modules(self.runner.model, self.survey, ends.layers)) as trunk:
                actual = trunk.enter(stacked(rows, batches))
        self._streams = exact, actual

    def _tune(self) -> None:
        assert self.method.measurement is not None
        if not all(map(self.journal.has, range(self.survey.depth))):
            self._tuned = tune(self.runner, self.schemes, self.method.measurement.rows(), self.method.seed)

    def _nearest(self, name: str, weight: Tensor, importance: Tensor | None) -> Quantized:
        importance = self.method.importance.get(name, importance)
        importance = torch.ones(weight.shape[1]) if importance is None else importance
        searches = self.method.rounding != "rtn"
        return round_to_nearest(weight, self.schemes[name], importance.to(weight.device) if searches else None)

    def _ends(self) -> Rounded:
        layers = [layer for layer in self.survey.by_block[None] if layer.name in self.schemes]
        rounded, statistics = Rounded(self.journal.zero_offset), self._statistics(None)
        for name, table in self.runner.weights(None, layers).items():
            require_finite(table.sum(dtype=torch.float32), name, "weights")
            uses = [name, self.survey.head] if self.survey.tied else [name]
            hessians = [found for use in uses if (found := statistics.get(use, Statistics()).hessian) is not None]
            hessian = torch.stack(hessians).sum(0).to(self.runner.device) if hessians else None
            feedback = plan_feedback(hessian) if hessian is not None and self.method.rounding == "feedback" else None
            parts = []
            for rows in self.team.share(table.split(max(_TABLE_WEIGHTS_AT_ONCE // table.shape[1], 1))):
                weight = rows.to(self.runner.device, torch.float32)
                if feedback:
                    parts.append(round_columns(weight, self.schemes[name], feedback).to("cpu"))
                else:
                    parts.append(self._nearest(name, weight, None if hessian is None else hessian.diagonal()).to("cpu"))
            rounded.add(name, join_rows(self.team.unshare(parts)), table)
        return rounded

    def _block(self, index: int) -> Rounded:
        exact, statistics = self.runner.open(index), self._statistics(index)
        weights = {
            layer.name: exact.get_parameter(f"{self.survey.local_name(layer.name)}.weight")
            for layer in self.survey.by_block[index]
            if layer.name in self.schemes
        }
        rounded = Rounded(self.journal.zero_offset)
        actual = Copier(self.runner.devices[index], self.runner.dtype)(exact)

        def accept(name: str, matrix: Quantized) -> None:
            rounded.add(name, matrix, weights[name])
            if self._streams:
                set_weight(actual.get_submodule(self.survey.local_name(name)), matrix.dequantize())

        def plainly(names: list[str]) -> None:
            mine = []
            for name in self.team.share(names):
                require_finite(weights[name].sum(dtype=torch.float32), name, "weights")
                importance = statistics.get(name, Statistics()).input_squares
                mine.append(
                    (self._tuned or {}).get(name) or self._nearest(name, weights[name].float(), importance).to("cpu")
                )
            for name, matrix in zip(names, self.team.unshare(mine), strict=True):
                accept(name, matrix.to(weights[name].device))

        if not self._streams:
            plainly(list(weights))
            return rounded

        prefix = f"{self.survey.block_name(index)}."
        stages = self._tracer(exact, index, self._streams[0])
        staged = {prefix + name for stage in stages for name in stage.names}
        plainly([name for name in weights if name not in staged and name.rsplit(".", 2)[0] not in staged])
        twins = Twins(
            StagedBlock(exact, index, self._streams[0]), StagedBlock(actual, index, self._streams[1]), self._positions
        )
        for stage in stages:
            names = [prefix + name for name in stage.names]
            energies = [found for name in names if (found := statistics[name].token_energy) is not None]
            pairs = twins.pairs(stage, token_emphasis(torch.stack(energies).sum(0)))
            first: nn.Module = exact.get_submodule(stage.names[0])
            second = actual.get_submodule(stage.names[0])
            if isinstance(first, Experts) and isinstance(second, Experts):
                if any(name.startswith(f"{names[0]}.") for name in weights):
                    for name, matrix in ExpertRounder(names[0], first, second, self.schemes, self.team).run(
                        pairs, self.runner.store
                    ):
                        accept(name, matrix)
            elif packed := {name: weights[name] for name in names if name in weights}:
                for name, matrix in round_dense(packed, self.schemes, statistics, pairs, self.team).items():
                    accept(name, matrix)
        twins.exact.finish()
        twins.actual.finish()
        return rounded
