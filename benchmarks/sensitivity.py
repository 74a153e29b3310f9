"""Holds the predicted KL against the measured one, for each role and each third of the depth.

It runs `hf-mixq quantize` with the arguments that follow its own. Then it adds one group's rounding errors at a time
to the float model. Asymmetric calibration's shifts are left out of those errors, since they undo other layers' errors.
"""

import argparse
import itertools
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import torch

from hf_mixq.api import result
from hf_mixq.cli import main as run_command
from hf_mixq.hf.data.tokenize import dataset_samples
from hf_mixq.hf.model.materialize import round_inputs, set_weights
from hf_mixq.quant.hessian import calibrate_asymmetrically
from hf_mixq.stages.rounding import linear, moe
from hf_mixq.stages.rounding.results import Rounded

SAMPLES, LENGTH = 4, 256
ROWS = 32  # every layer's rows are a multiple of this


class Shifts:
    """Remembers how far asymmetric calibration moved each run of rows, by the first weights of that run."""

    def __init__(self):
        self.by_first_weights = {}

    def calibrate(self, weight, *statistics):
        moved = calibrate_asymmetrically(weight, *statistics)
        for before, after in zip(self._runs(weight), self._runs(moved), strict=True):
            self.by_first_weights[before[0, :16].numpy().tobytes()] = (after - before).bfloat16()
        return moved

    def of(self, weight):
        runs = self._runs(weight)
        shifts = [self.by_first_weights[run[0, :16].numpy().tobytes()] for run in runs]
        return torch.stack(shifts).view(weight.shape)

    def _runs(self, weight):
        return weight.float().cpu().reshape(-1, ROWS, weight.shape[-1])


def group_of(layer, depth):
    third = None if layer.block is None else 3 * layer.block // depth
    return layer.name.rpartition(".")[2], layer.expert is not None, third


def with_errors(runner, index, rounded, group, shifts):
    """A working copy of a block in which only the layers of one group are rounded."""
    block = runner.open(index)
    for stack, packed in rounded.stacks:
        if group_of(stack.first, runner.structure.depth) == group:
            module = runner.module_of(block, stack.first)
            set_weights(module, stack, packed.matrix().dequantize() - shifts.of(runner.weight(block, stack)))
            round_inputs(module, packed.scheme.as_served().inputs, None)
    return block


def measured_kl(runner, results, groups, shifts, ids):
    with runner.shell() as shell:
        streams = [shell.enter([ids])]  # the float model's, before each block
    for index in range(runner.structure.depth):
        streams.append(streams[-1].fork())
        streams[-1].advance(runner.open(index), index)

    def log_probs(shell, stream):
        return torch.cat([shell.logits(row).log_softmax(-1) for row in stream.hidden[0].get()])

    with runner.shell() as shell:
        reference = log_probs(shell, streams[-1])
    for group, layers in groups.items():
        blocks = {layer.block for layer in layers}
        first = min(blocks - {None}, default=0)
        ends = [pair for pair in results.read(None).as_served().stacks if pair[0].first in layers]
        with runner.shell(Rounded(ends).around_blocks(runner)) as shell:
            stream = shell.enter([ids]) if ends else streams[first].fork()
            for index in range(first, runner.structure.depth):
                rounded = results.read(index) if index in blocks else Rounded()
                stream.advance(with_errors(runner, index, rounded, group, shifts), index)
            yield group, float((reference.exp() * (reference - log_probs(shell, stream))).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--development", type=Path, required=True, help="text that calibration doesn't see")
    args, command = parser.parse_known_args()
    shifts = Shifts()

    def compare_and_describe(job, found, results, resume):
        opened = job.model
        start = time.process_time()
        samples = dataset_samples(args.development, job.encoder, column=None, most=SAMPLES)
        ids = torch.stack([sample[:LENGTH] for sample in itertools.islice(samples, SAMPLES)])
        groups, predicted = defaultdict(list), defaultdict(float)
        for layer, scheme in found.plan:
            if not scheme.is_float:
                group = group_of(layer, opened.structure.depth)
                groups[group].append(layer)
                predicted[group] += job.estimates.predicted.costs[layer.name][scheme]
        print("| Layers | Third | Predicted | Measured | Ratio |\n|---|---|---|---|---|")
        for group, measured in measured_kl(opened.runner, results, groups, shifts, ids):
            name, is_expert, third = group
            cells = ["experts' " * is_expert + name, "" if third is None else third + 1]
            cells += [f"{predicted[group]:.2g}", f"{measured:.2g}", f"{predicted[group] / measured:.2f}"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
        print(f"Comparing took {time.process_time() - start:.0f} CPU seconds.")
        return result.describe(job, found, results, resume)

    with (
        patch.object(linear, "calibrate_asymmetrically", shifts.calibrate),
        patch.object(moe, "calibrate_asymmetrically", shifts.calibrate),
        patch("hf_mixq.api.pipeline.describe", compare_and_describe),
    ):
        raise SystemExit(run_command(["quantize", *command]))


if __name__ == "__main__":
    main()
