"""The ways to round: one module for each value of `rounding`."""

from hf_mixq_spec.errors import MixqError, suggest
from hf_mixq.stages.rounding.rounders.autoround import AutoRoundRounder
from hf_mixq.stages.rounding.rounders.gptq import GptqRounder
from hf_mixq.stages.rounding.rounders.imatrix import ImatrixRounder
from hf_mixq.stages.rounding.rounders.rtn import Rounder

ROUNDERS: dict[str, type[Rounder]] = {
    "gptq": GptqRounder,
    "feedback": GptqRounder,
    "imatrix": ImatrixRounder,
    "rtn": Rounder,
    "autoround": AutoRoundRounder,
}


def get_rounder(name: str) -> type[Rounder]:
    if name not in ROUNDERS:
        raise MixqError(f"rounding={name!r} is not one of {', '.join(ROUNDERS)}.{suggest(name, ROUNDERS)}")
    return ROUNDERS[name]
