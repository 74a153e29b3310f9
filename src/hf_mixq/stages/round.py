"""The rounding stage. It fills a journal; the model stays float until a finished journal is installed in it."""

from functools import partial
from pathlib import Path

from torch import Tensor

from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.formats.gguf.imatrix import import_imatrix
from hf_mixq.stages.calibration.statistics import Needs
from hf_mixq.api.config import MixedQuantConfig
from hf_mixq_spec.effort import get_effort
from hf_mixq.formats.common.format import Format
from hf_mixq.quant.types.bitstream import Packed
from hf_mixq.hf.model.offload import home_device, write_parameter
from hf_mixq.hf.model.replace import adjustable_vectors, install, unfuse_experts
from hf_mixq.hf.model.runner import Runner
from hf_mixq.stages.calibrate import refines
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.stages.rounding.driver import round_model
from hf_mixq.stages.rounding.refine import Student, refine
from hf_mixq.stages.rounding.results import RoundedModel, ResumeState, Rounded
from hf_mixq.stages.rounding.rounders import get_rounder
from hf_mixq.stages.rounding.rounders.rtn import RoundingInputs
from hf_mixq.utils.io import file_digest, fingerprint
from hf_mixq_spec.version import __version__


def prepare_rounding(context: FloatModel, config: MixedQuantConfig) -> RoundingInputs:
    """Refuses a model that the rounder can't take, and reads its imatrix file if it has one."""
    runner = context.runner
    get_rounder(config.rounding).require_fit(runner, context.group)
    imported = config.imatrix and import_imatrix(Path(config.imatrix), runner.structure, runner.model.config.model_type)
    # A GGUF file takes its vectors from the float GGUF.
    vectors = adjustable_vectors(runner.model) if refines(context, config) and not context.template else frozenset()
    is_gptq = get_rounder(config.rounding).needs is Needs.HESSIANS
    scales = config.scale_channels and is_gptq and get_effort(config.effort).scales_channels
    return RoundingInputs(None, imported or None, config.seed, scales, vectors)


def needs_calibration(config: MixedQuantConfig) -> bool:
    rounds_by_it = get_rounder(config.rounding).needs is not Needs.NOTHING and not config.imatrix
    return rounds_by_it or bool(get_effort(config.effort).samples_a_refining)


def round_by_plan(
    context: FloatModel, config: MixedQuantConfig, inputs: RoundingInputs, resume: ResumeState, plan: Plan
) -> RoundedModel:
    rounder, measured = get_rounder(config.rounding), inputs.measurement
    text = measured and (measured.entry.folder.name, measured.entry.facts["rows"], measured.batch_size)
    settings = (rounder.name, config.seed, config.imatrix and file_digest(Path(config.imatrix)))
    folding = (inputs.scales_channels, bool(inputs.vectors))
    key = fingerprint(__version__, context.identity, text, settings, folding, plan.packed, context.group)
    journal = resume.open(context.cache / "resume" / key, plan)
    round_model(rounder(context.runner, context.group, plan.packed, inputs), journal)
    if not measured or not (samples := inputs.refining(plan.bpw)):
        return journal
    refined, parts = resume.open(context.cache / "resume" / f"{key}-refined", plan), context.runner.structure.by_block
    if not all(context.group.gather(all(map(refined.has, parts)))):
        student = Student(context.runner, journal, inputs.vectors)
        if not refine(student, samples, measured.batch_size, context.group):
            return journal
        for index in parts:
            refined.write(index, student.rounded(index))
    return refined


def install_rounded(runner: Runner, journal: RoundedModel, format: Format) -> int:
    """Gives how many norms and biases it changed."""
    changed = 0
    for index in runner.structure.by_block:
        within = "" if index is None else runner.structure.block_name(index)
        unfuse_experts(runner.model, within)
        layers: dict[str, Packed] = {}
        for key, vector in (rounded := journal.read(index)).vectors.items():
            owner, _, name = key.rpartition(".")
            write_parameter(runner.model.get_submodule(owner), name, vector)
            changed += 1
        for stack, packed in rounded.stacks:
            home = home_device(runner.model.get_submodule(stack.first.name))
            packed = packed.repacked(format.packing(packed.scheme)).map(partial(Tensor.to, device=home))
            found = Rounded([(stack, packed)]).layers
            # With offloading, even the codes may not fit in memory, so they stay mapped from the journal.
            if home.type == "cpu" and not runner.offloaded:
                found = {name: layer.map(Tensor.clone) for name, layer in found.items()}
            layers |= found
        install(runner.model, runner.structure, layers, within)
    return changed
