"""The ways to round: one module for each value of `rounding`."""

from hf_mixq.stages.rounding.rounders.autoround import AutoRoundRounder
from hf_mixq.stages.rounding.rounders.gptq import GptqRounder
from hf_mixq.stages.rounding.rounders.rtn import ImatrixRounder, Rounder

ROUNDERS: dict[str, type[Rounder]] = {
    rounder.name: rounder for rounder in (GptqRounder, ImatrixRounder, Rounder, AutoRoundRounder)
}
