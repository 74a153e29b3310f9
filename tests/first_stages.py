"""The first stages of a run, one at a time."""

import torch

from hf_mixq.api.job import goal_for, open_for_work
from hf_mixq.api.source import open_float
from hf_mixq.formats.common.format import Prepared
from hf_mixq.spec.resolving import resolve
from hf_mixq.stages.allocate import estimate_sensitivity
from hf_mixq.stages.calibrate import calibrate, gather_samples
from hf_mixq.stages.rounding.rounders import ROUNDERS


class Stages:
    def __init__(self, folder, config, **load):
        self.settings = resolve(config)
        self.model, source = open_float(str(folder), self.settings, dtype=torch.float32, **load)
        self.opened, self.encoder = open_for_work(self.model, source, self.settings)
        self.structure, self.rounder = self.opened.structure, ROUNDERS[self.settings.rounding.method]

    def samples(self):
        return gather_samples(self.opened, self.encoder, self.settings.calibration, self.rounder)

    def first_samples(self):
        return self.samples().first

    def measure(self):
        return calibrate(self.opened, self.encoder, self.samples())

    def estimate(self, measurement):
        goal = goal_for(
            self.opened, self.settings, Prepared(self.model, self.structure, self.opened.names, {}, 0, None)
        )
        return estimate_sensitivity(self.opened, [goal], measurement, self.settings.sensitivity, self.rounder.needs)[0][
            0
        ]
