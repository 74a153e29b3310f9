"""The stages that lead to a plan.

They settle the goal before the long work, estimate the sensitivities (each layer's cost under each scheme), and
allocate a scheme to each unit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.memory import top_k
from hf_mixq.hf.model.passes import together
from hf_mixq.hf.model.structure import ModelStructure, head_counts
from hf_mixq.quant import BitMap, head_split_objection
from hf_mixq.quant.ranges import Ranges, widest
from hf_mixq.spec import OWN, MixqError, Target, listing, warn
from hf_mixq.spec.names import SENSITIVITIES
from hf_mixq.stages.allocation.allocator import Allocator
from hf_mixq.stages.allocation.importing import apply_map
from hf_mixq.stages.allocation.plans import Budget, Plan, Problem, Sensitivities
from hf_mixq.stages.allocation.released import within_source
from hf_mixq.stages.allocation.units import Rules, build_units, surviving, widest_split, without_overflows
from hf_mixq.stages.calibration.forward import measure_ranges
from hf_mixq.stages.calibration.statistics import Measurement, Needs
from hf_mixq.stages.sensitivity.fisher import fisher_sensitivities
from hf_mixq.stages.sensitivity.kl import kl_sensitivities
from hf_mixq.stages.sensitivity.training import (
    TrainedLayer,
    match_layers,
    read_training_statistics,
    training_sensitivities,
)


@dataclass(frozen=True)
class Goal:
    problem: Problem
    budget: Budget | None  # None if the user gave a plan or `max_kl`
    plan: Plan | None  # set if the user gave a plan in a file
    trained: Mapping[str, TrainedLayer] | None


@dataclass(frozen=True)
class Estimates:
    predicted: Sensitivities  # the KL that each scheme is predicted to cost each layer
    deciding: Sensitivities  # what the allocator minimizes: `predicted`, or costs from a fine-tuning run


def pose_problem(structure: ModelStructure, text_config: object, rules: Rules, other_bytes: int) -> Problem:
    heads = head_counts(text_config)
    objection = head_split_objection(*heads, ways=rules.tensor_parallel)
    if objection:
        raise MixqError(f"tensor_parallel={rules.tensor_parallel} doesn't fit this model: {objection}.")
    if structure.tied and structure.head in rules.overrides:
        raise MixqError(f'{structure.head} is tied to {structure.embedding}. Pin that instead, with runtime="{OWN}".')
    units = build_units(structure.layers, rules, structure.modules, structure.head if structure.tied else None)
    if rules.runtime.needs_packed_experts and any(unit.layers[0].expert and unit.float_reason for unit in units):
        raise MixqError(f"{rules.runtime.name} loads no float experts in this format. Pack them, or leave format out.")
    if rules.chooses_split:
        rules = replace(rules, tensor_parallel=widest_split(units, rules, heads))
    kept = surviving(units, rules)
    has_lost_options = kept != units and not rules.is_uniform and not any(layer.release for layer in structure.layers)
    unsplit = units if has_lost_options else []
    kept = [within_source(unit, rules) for unit in kept]
    if rules.is_uniform:
        kept = [replace(unit, options=(unit.exact or min(unit.options, key=unit.stored_bytes),)) for unit in kept]
    return Problem(kept, rules, other_bytes, top_k(text_config), structure.tied, unsplit)


def set_goal(model: FloatModel, problem: Problem, target: Target, bit_map: BitMap | None, sensitivity: str) -> Goal:
    structure = model.structure
    trained = None
    if sensitivity not in SENSITIVITIES:
        trained = match_layers(read_training_statistics(Path(sensitivity)), structure.layers, structure.modules)
    if bit_map is None:
        return Goal(problem, None if target.max_kl else Budget.of(problem, target), None, trained)
    other_modules = [*structure.modules, *(tensor.key for tensor in model.names.unloaded)]
    plan = apply_map(bit_map, problem, other_modules)
    if plan.changes and problem.padded:
        padded_plan = apply_map(bit_map, problem.padded, other_modules)
        if len(padded_plan.changes) < len(plan.changes):
            problem = problem.padded
            plan = padded_plan
    if plan.changes:
        warn(
            f"{len(plan.changes)} layers of the plan were changed to suit {problem.rules.runtime.name}, for "
            f"{sum(change['added_bytes'] for change in plan.changes):+} bytes: "
            f"{listing((change['name'] for change in plan.changes), 3)}. allocation.json lists them."
        )
    return Goal(replace(problem, units=plan.units, padded=None), None, plan, trained)


def within_ranges(goal: Goal, ranges: Ranges, target: Target) -> Goal:
    """Returns the goal without the schemes whose kernels the activations would overflow."""

    def safe(problem: Problem) -> Problem:
        units = [without_overflows(unit, ranges, problem.rules) for unit in problem.units]
        return replace(problem, units=units, padded=problem.padded and safe(problem.padded))

    problem = safe(goal.problem)
    return replace(goal, problem=problem, budget=goal.budget and Budget.of(problem, target))


def estimate_sensitivity(
    model: FloatModel, goals: Sequence[Goal], measurement: Measurement, sensitivity: str, needs: Needs
) -> tuple[list[Estimates], Ranges]:
    """Returns each goal's estimates, and the largest activations on all the text, which the same pass completes."""
    by_goal = [[unit for unit in goal.problem.freest_units if not unit.float_reason] for goal in goals]
    distinct = [units for number, units in enumerate(by_goal) if units not in by_goal[:number]]
    walks = [fisher_sensitivities(model, units, measurement, needs) for units in distinct]
    ranging = measure_ranges(model, measurement.unmeasured, measurement.forward_batch_size)
    ranges, *predictions = together(model.runner, "Estimating sensitivity", ranging, *walks)
    estimates = []
    for units, predicted in zip(distinct, predictions, strict=True):
        if sensitivity == "kl":
            predicted = kl_sensitivities(model, units, measurement, predicted)
        trained = goals[by_goal.index(units)].trained
        deciding = predicted if trained is None else training_sensitivities(model.runner, units, trained)
        # Machines may round differently, and every process must arrive at the same plan.
        estimates.append(model.group.on_main(partial(Estimates, predicted, deciding)))
    return [estimates[distinct.index(units)] for units in by_goal], widest(measurement.ranges, ranges)


def allocate(goal: Goal, estimates: Estimates | None) -> Plan:
    """Chooses each unit's scheme. `estimates` may be None only if no unit has a choice."""
    if goal.plan is not None:
        return goal.plan
    assert goal.budget is not None
    if estimates is None:
        return goal.problem.plan([unit.options[0] for unit in goal.problem.units], target=goal.budget.target)
    return Allocator(goal.problem, estimates.deciding).allocate(goal.budget.nbytes, goal.budget.target)
