"""The stages that lead to a plan: the goal, which is settled before the long work; sensitivities; allocation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedModel

from hf_mixq.stages.allocation.importing import apply_map
from hf_mixq.api.plan_files import load_map
from hf_mixq.stages.allocation.plans import Allocator, Budget, Plan, Problem, Sensitivities
from hf_mixq.stages.allocation.splits import surviving, widest_split
from hf_mixq.stages.allocation.units import Rules, build_units
from hf_mixq.stages.calibration.statistics import Measurement
from hf_mixq.stages.calibration.training_io import TrainedLayer, read_training_statistics
from hf_mixq.api.config import SENSITIVITIES, MixedQuantConfig, given, rules_of
from hf_mixq.core.task import Task
from hf_mixq_spec.errors import MixqError, listing, warn
from hf_mixq.formats import FORMATS
from hf_mixq.formats.mlx.families import require_faithful
from hf_mixq.formats.common.runtimes import COMPRESSED_TENSORS, MLX, head_split_objection
from hf_mixq.hf.model.key_mapping import KeyMapping, other_bytes
from hf_mixq.hf.model.memory import top_k
from hf_mixq.formats.common.limits import with_limits
from hf_mixq.hf.model.structure import ModelStructure, head_counts
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.stages.sensitivity.fisher import fisher_sensitivities
from hf_mixq.stages.sensitivity.kl import kl_sensitivities
from hf_mixq.stages.sensitivity.training import match_layers, training_sensitivities
from hf_mixq.stages.rounding.rounders import get_rounder


@dataclass(frozen=True)
class Goal:
    problem: Problem
    budget: Budget | None  # None with a plan or `max_kl`
    plan: Plan | None  # from a file
    trained: Mapping[str, TrainedLayer] | None


@dataclass(frozen=True)
class Estimates:
    predicted: Sensitivities  # as KL
    deciding: Sensitivities  # what the allocator goes by; the same unless they come from training


def pose_problem(model: PreTrainedModel, structure: ModelStructure, names: KeyMapping, rules: Rules) -> Problem:
    text = model.config.get_text_config()
    heads = head_counts(text)
    if objection := head_split_objection(*heads, ways=rules.tensor_parallel):
        raise MixqError(f"tensor_parallel={rules.tensor_parallel} doesn't fit this model: {objection}.")
    if structure.tied and any(pattern == structure.head for pattern in rules.overrides):
        raise MixqError(f'{structure.head} is tied to {structure.embedding}. Pin that instead, with runtime="hf-mixq".')
    format = FORMATS[rules.runtime.formats[0]]
    layers = with_limits(structure, model, format.name).layers
    units = build_units(layers, rules, structure.modules, structure.head if structure.tied else None)
    if format.name == COMPRESSED_TENSORS and rules.runtime.uniform_experts:
        if any(unit.layers[0].expert and unit.float_reason for unit in units):
            raise MixqError(
                "Transformers loads no float experts in the compressed-tensors format. Pack them, or leave format out."
            )
    problem = Problem(units, rules, other_bytes(model, structure, names, format), top_k(text), structure.tied)
    if not rules.chooses_split:
        return problem
    rules = replace(rules, tensor_parallel=widest_split(units, rules, heads))
    kept = surviving(units, rules)
    return replace(problem, units=kept, rules=rules, unsplit=units if kept != units else ())


def require_writable_family(config: MixedQuantConfig, model_type: str, model: PreTrainedModel, task: Task) -> None:
    """`model_type` is that of the config.json that will be saved."""
    if config.runtime == MLX:
        if task != Task.TEXT:
            raise MixqError(f"mlx-lm loads models that predict tokens, and this one gives {task}s. Change the runtime.")
        require_faithful(model_type, model.config.get_text_config())


def set_goal(context: FloatModel, config: MixedQuantConfig) -> Goal:
    structure, trained = context.runner.structure, None
    by_kl = {
        "max_kl": config.max_kl,
        'sensitivity="kl"': config.sensitivity == "kl",
        "written_samples": given(config).get("written_samples"),
    }
    if structure.task != Task.TEXT and (option := next(filter(by_kl.get, by_kl), None)):
        raise MixqError(
            f"{option} needs a model that predicts tokens, and this one gives {structure.task}s. Leave it out."
        )
    saved_type = context.source.origin.config.get("model_type") or context.runner.model.config.model_type
    require_writable_family(config, saved_type, context.runner.model, structure.task)
    rules = rules_of(config)
    rules = replace(rules, chooses_split=False) if config.plan else rules  # a plan's groups are the user's choice
    problem = pose_problem(context.runner.model, structure, context.names, rules)
    if context.template:
        problem = replace(problem, other_bytes=context.template.other_bytes)
    if config.sensitivity not in SENSITIVITIES:
        trained = match_layers(read_training_statistics(Path(config.sensitivity)), structure.layers, structure.modules)
    if not config.plan:
        return Goal(
            problem, None if config.max_kl else Budget.of(problem, config.target_bpw, config.target_size), None, trained
        )
    unloaded = [tensor.key for tensor in context.names.unloaded]
    plan = apply_map(load_map(str(config.plan)), problem, [*structure.modules, *unloaded])
    if plan.changes:
        warn(
            f"{len(plan.changes)} layers of the plan were changed to suit {config.runtime}, for "
            f"{sum(change['added_bytes'] for change in plan.changes):+} bytes: "
            f"{listing((change['name'] for change in plan.changes), 3)}. allocation.json lists them."
        )
    return Goal(replace(problem, units=plan.units), None, plan, trained)


def estimate_sensitivity(context: FloatModel, config: MixedQuantConfig, goal: Goal, measurement: Measurement) -> Estimates:
    runner, units = context.runner, goal.problem.unsplit or goal.problem.units
    predicted = fisher_sensitivities(runner, units, measurement, get_rounder(config.rounding).needs)
    if config.sensitivity == "kl":
        predicted = kl_sensitivities(runner, units, measurement, predicted, context.cache)
    deciding = predicted if goal.trained is None else training_sensitivities(runner, units, goal.trained)
    # Machines may round differently, and every process must arrive at the same plan.
    return context.group.on_main(lambda: Estimates(predicted, deciding))


def allocate(goal: Goal, estimates: Estimates | None) -> Plan:
    """Without estimates, no unit may have a choice."""
    if goal.plan is not None:
        return goal.plan
    assert goal.budget is not None
    if estimates is None:
        return goal.problem.plan([unit.options[0] for unit in goal.problem.units], target=goal.budget.target)
    return Allocator(goal.problem, estimates.deciding).allocate(goal.budget.nbytes, goal.budget.target)
