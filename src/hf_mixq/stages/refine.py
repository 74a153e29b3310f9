"""The refinement stage, which tunes a rounded model's scales end to end."""

from collections.abc import Sequence

from torch import Tensor

from hf_mixq.hf.float_model import FloatModel
from hf_mixq.spec import note
from hf_mixq.stages.rounding.refine import Student, refine
from hf_mixq.stages.rounding.results import RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import RoundingInputs


def refine_model(
    model: FloatModel, inputs: RoundingInputs, samples: Sequence[Tensor], rounded: RoundedModel, refined: RoundedModel
) -> RoundedModel:
    """Fills `refined` and returns it. If refining doesn't lower the KL, it returns `rounded` instead."""
    assert inputs.measurement is not None
    parts = model.structure.by_block
    if all(model.group.gather(all(map(refined.has, parts)))):
        return refined
    student = Student(model.runner, rounded, inputs.vectors)
    if not refine(student, samples, inputs.measurement.batch_size, model.group, refined.folder):
        note("Refining did not lower the KL on the text that it kept aside, so its changes are left out.")
        return rounded
    for index in parts:
        refined.write(index, student.rounded(index))
    return refined
