"""The first stages of a run, one at a time."""

import torch

from hf_mixq.stages.allocate import estimate_sensitivity, set_goal
from hf_mixq.stages.calibrate import calibrate, gather_samples
from hf_mixq.hf.float_model import open_context
from hf_mixq.api.opening import open_float
from hf_mixq.utils.distributed import ProcessGroup


class Stages:
    def __init__(self, folder, config, **load):
        self.model, source = open_float(str(folder), config, dtype=torch.float32, **load)
        self.config, self.context = config, open_context(self.model, config, source, ProcessGroup())
        self.structure = self.context.runner.structure

    def first_samples(self):
        return gather_samples(self.context, self.config).first

    def measure(self):
        return calibrate(self.context, gather_samples(self.context, self.config))

    def estimate(self, measurement):
        return estimate_sensitivity(self.context, self.config, set_goal(self.context, self.config), measurement)
