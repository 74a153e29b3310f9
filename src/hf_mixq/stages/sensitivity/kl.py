"""Sensitivities from the KL that each unit causes when it alone is rounded."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.materialize import round_inputs, set_stack
from hf_mixq.hf.model.passes import together
from hf_mixq.hf.model.runnable import in_fp32
from hf_mixq.hf.model.runner import Runner
from hf_mixq.quant import Layer, Scheme, round_to_nearest
from hf_mixq.quant.layer import stacks
from hf_mixq.stages.allocation.plans import Sensitivities
from hf_mixq.stages.allocation.units import Unit
from hf_mixq.stages.calibration.statistics import Measurement, Needs
from hf_mixq.stages.sensitivity.fisher import Costs, fisher_sensitivities, with_proxies
from hf_mixq.stages.sensitivity.measured import as_batches, divergences, probe_samples
from hf_mixq.utils import cuda_precision, new_entry, open_entry, track

_PROBE_BITS = 4


def kl_sensitivities(
    model: FloatModel, units: Sequence[Unit], measurement: Measurement, predicted: Sensitivities
) -> Sensitivities:
    """Measures each unit's KL at one scheme of about 4 bits, and scales all its `predicted` costs to agree."""
    probes: dict[str, dict[Layer, Scheme]] = defaultdict(dict)
    probe_units = []
    costs: Costs = {}
    for unit in units:
        if unit.in_block:
            scheme = min(unit.packed_options, key=lambda option: (abs(option.bits - _PROBE_BITS), -option.group_size))
            probe_units.append(replace(unit, options=(scheme,)))
            for layer in unit.layers:
                # One expert alone changes the output too little, so all experts of a module are measured together.
                probes[layer.expert_group or unit.name][layer] = scheme
        else:
            costs |= {layer.name: predicted.costs[layer.name] for layer in unit.layers}
    walk = fisher_sensitivities(model, probe_units, measurement, Needs.IMATRIX)
    (expected,) = together(model.runner, "Estimating sensitivity", walk)
    folder = model.cache.path("kl", measurement.entry.folder.name, measurement.rows, probe_units)
    entry = open_entry(folder)
    if entry is None:
        with new_entry(folder) as entry:
            entry.facts.update(_divergences(in_fp32(model.runner), probes, measurement))
    for name, divergence in entry.facts.items():
        forecast = sum(expected.costs[layer.name][scheme] for layer, scheme in probes[name].items())
        for layer in probes[name]:
            if forecast > 0 and measurement.counts.get(layer.name):
                unscaled = predicted.costs[layer.name]
                costs[layer.name] = {scheme: cost * divergence / forecast for scheme, cost in unscaled.items()}
    return with_proxies("kl", units, costs)


@cuda_precision("ieee")
def _divergences(runner: Runner, probes: dict[str, dict[Layer, Scheme]], measurement: Measurement) -> dict[str, float]:
    """Returns the KL that each entry of `probes` causes when only its layers are rounded.

    Each entry's stream branches from the float stream at the entry's block. All streams advance together, so each
    block's weights are read once.
    """
    structure = runner.structure
    batches = as_batches(probe_samples(measurement.given))
    plain = runner.enter(batches)
    changed: dict[str, HiddenStates] = {}
    for index in track(range(structure.depth), "Measuring KL"):
        block = runner.open(index)
        statistics = measurement.of_block(index, structure.by_block[index])
        for stream in changed.values():
            stream.advance(block, index)
        for name, schemes in probes.items():
            if next(iter(schemes)).block == index:
                probed = runner.materializer(index)(block)
                for stack in stacks(schemes, schemes.get, runner.devices[index]):
                    weight = runner.weight(block, stack).float()
                    squares = statistics[stack.module_name].input_squares
                    importance = None if squares is None else stack.take(squares).to(weight.device)
                    rounded = round_to_nearest(weight, schemes[stack.first], importance)
                    module = runner.module_of(probed, stack.first)
                    set_stack(module, stack, rounded)
                    round_inputs(module, rounded.scheme.inputs, None)  # no static scale is calibrated yet
                changed[name] = plain.fork()
                changed[name].advance(probed, index)
        plain.advance(block, index)

    return dict(zip(changed, divergences(runner, batches, range(len(batches)), plain, changed.values()), strict=True))
