"""The ways to round: one module for each value of `rounding`."""

from hf_mixq.stages.rounding.rounders.autoround import AutoRoundRounder
from hf_mixq.stages.rounding.rounders.gptq import GptqRounder
from hf_mixq.stages.rounding.rounders.rtn import ImatrixRounder, Rounder
from hf_mixq_spec import MixqError as MixqError
from hf_mixq_spec import suggest as suggest

ROUNDERS: dict[str, type[Rounder]] = {one.name: one for one in (GptqRounder, ImatrixRounder, Rounder, AutoRoundRounder)}
