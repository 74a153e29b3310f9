"""All that decides the files of a family's sizes, found without loading any weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from hf_mixq.stages.calibration.collect import digest
from hf_mixq.api.config import MixedQuantConfig
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.auto import hub_options
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.stages.calibrate import dataset_supply
from hf_mixq.hf.encoding import side_files, encoder_for
from hf_mixq.stages.evaluate import held_out_text
from hf_mixq.api.opening import open_empty
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.loading import base_of
from hf_mixq.hf.sources.origin import Origin
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.formats.gguf.files import part_names
from hf_mixq_spec.version import __version__

_FILE_OPTIONS = ("sensitivity", "imatrix", "base_gguf")


def family_inputs(name: str, config: MixedQuantConfig, options: Mapping[str, Any]) -> tuple[object, object]:
    """JSON that changes with the source, and JSON that changes with anything else that a run reads."""
    adapter, base, base_options = base_of(name, **options)
    origin = Origin.of(Path(cached_file(base, CONFIG, **hub_options(base_options))).absolute().parent)
    files = None if origin.revision else FileSource.find(origin)
    source = [origin.revision, files and files.fingerprint, origin.config, adapter and adapter.fingerprint]

    model, origin = open_empty(name, **options), adapter.over(origin) if adapter else origin
    runner = Runner(model, find_structure(model), ActivationCache())
    encoder = encoder_for(runner, origin, config.tokenizer, config.trust_remote_code)
    length = min(config.seq_len, runner.context or config.seq_len)
    # The samples stand for a dataset of any kind, with its subfolders, its images and its revision on the Hub.
    samples = [] if config.dataset is None else list(dataset_supply(runner, encoder, config, length))
    text = held_out_text(runner, encoder, config, length)
    others = [
        digest(samples),
        text and digest(text.samples),
        side_files(origin, encoder, config),
        [_status(Path(value)) for option in _FILE_OPTIONS if os.path.exists(value := getattr(config, option) or "")],
        (__version__, torch.__version__, transformers.__version__),
    ]
    return source, others


def _status(path: Path) -> object:
    """Of a file with its other parts, or of a converter's code."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else map(path.with_name, part_names(path.name))
    return [(file.name, (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files if file.exists()]
