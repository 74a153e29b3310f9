"""Measures an importance matrix for other tools."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from hf_mixq.api.job import open_for_work
from hf_mixq.api.source import open_float
from hf_mixq.formats import write_imatrix
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.spec import Settings
from hf_mixq.stages.calibrate import calibrate, dataset_name, gather_samples
from hf_mixq.stages.rounding.rounders.rtn import ImatrixRounder
from hf_mixq.utils import fast_matmuls


@torch.no_grad()
def measure_imatrix(name: str, output: Path, settings: Settings, **options: Any) -> None:
    opened, encoder = open_for_work(*open_float(name, settings, **options), settings)
    write_measured_imatrix(opened, encoder, output, settings)


@fast_matmuls()
def write_measured_imatrix(opened: FloatModel, encoder: Encoder, output: Path, settings: Settings) -> None:
    measured = calibrate(opened, encoder, gather_samples(opened, encoder, settings.calibration, ImatrixRounder))
    structure = opened.structure
    collection = measured.collection
    blocks = map(measured.as_measured, range(structure.depth))
    sums = {layer: (stats.input_squares, stats.tokens) for block in blocks for layer, stats in block.items()}
    text = (
        dataset_name(settings.calibration, measured),
        collection["processed_samples"],
        collection["seq_length"],
    )
    opened.group.on_main(partial(write_imatrix, output, sums, structure, opened.runner.model.config.model_type, text))
