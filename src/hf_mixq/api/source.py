"""Loads a float model for a run. That can take many minutes, so the checks that need no weights come first."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.accelerate import get_max_memory

from hf_mixq.api.problem import outlined, problem_for, with_runtime
from hf_mixq.formats.common.layout import Blueprint
from hf_mixq.hf.float_model import reserve_for
from hf_mixq.hf.model.auto import auto_class, empty_model, explained, read_config, stated_task
from hf_mixq.hf.model.key_mapping import KeyMapping
from hf_mixq.hf.model.memory import with_reserve
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.sources.adapter import Merge
from hf_mixq.hf.sources.folders import LocalFolder
from hf_mixq.hf.sources.loading import base_of, open_source
from hf_mixq.hf.sources.origin import WeightSource, coding_of
from hf_mixq.hf.sources.side_files import SideFiles
from hf_mixq.spec import OPTIONS, Settings
from hf_mixq.utils.devices import total_bytes

MaxMemory = dict[Any, Any]
_MODEL_FILES = ("config.json", "adapter_config.json", "*.index.json", "*model*.safetensors", "*model*.bin")


def preflight(
    empty: PreTrainedModel, settings: Settings, stored_config: Mapping[str, Any]
) -> Callable[[MaxMemory], MaxMemory]:
    """Checks the options against `empty`, the model without its weights.

    Returns a function that lowers the limits in a `max_memory` of `from_pretrained`, so that the weights leave room for
    quantization to work.
    """
    structure = find_structure(empty)
    settings = with_runtime(settings, structure, quietly=True)
    blueprint = Blueprint(empty, structure, KeyMapping({}, {}, []), stored_config)
    problem = problem_for(outlined(blueprint, settings), settings)
    if settings.target.bpw:
        problem.budget_for_bpw(settings.target.bpw)
    reserve = reserve_for(empty, structure, settings.calibration.seq_len, settings.rounding.method == "gptq")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.device("cuda", number) for number in range(gpu_count)]
    # This refuses a device that is too small for the work. It is skipped on accelerators other than CUDA, where it is
    # not yet known which device will compute.
    if gpus or not torch.accelerator.is_available():
        reserve(max(gpus, key=total_bytes, default=torch.device("cpu")))
    weights = sum(parameter.nbytes for parameter in empty.parameters())
    return partial(with_reserve, reserve=reserve, weights=weights)


def open_empty(name: str, **options: Any) -> PreTrainedModel:
    adapter, name, options = base_of(name, **options)
    model_config = read_config(name, **options)
    coding_of(model_config.to_dict(), name)
    dtype = options.get("dtype")
    if dtype not in (None, "auto"):
        model_config.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    with explained(name):
        task = adapter.task if adapter else None
        loader = auto_class(model_config, stated_task(name, task, **options))
        return empty_model(model_config, bool(options.get("trust_remote_code")), loader)


def open_float(name: str, settings: Settings, **options: Any) -> tuple[PreTrainedModel, WeightSource]:
    """Checks an empty copy of the model, and then loads its weights. `options` go to `from_pretrained`."""
    empty = open_empty(name, **options)
    leave_room = preflight(empty, settings, {})
    adapter = base_of(name, **options)[0]
    if adapter:
        Merge(adapter, empty, {})  # refuses an adapter that doesn't fit
    if options.get("device_map") in ("auto", "balanced", "balanced_low_0", "sequential"):
        with explained(name):
            options["max_memory"] = leave_room(get_max_memory(options.get("max_memory")))
    return open_source(name, **options)


def source_folders(name: str, options: Mapping[str, Any]) -> list[Path]:
    """Returns the model's folder, and that of its base if it is an adapter."""
    return [Path(name), Path(base_of(name, **options)[1])]


def input_paths(name: str, settings: Settings) -> list[Path]:
    """Returns the files that a run reads, which none of its outputs may replace."""
    given = (value for option, value in settings.given.items() if OPTIONS[option].kind in ("path", "source"))
    paths = [Path(value).expanduser() for value in given if isinstance(value, str | os.PathLike)]
    for folder in filter(Path.is_dir, source_folders(name, {}) if os.path.isdir(name) else ()):
        side = SideFiles(LocalFolder(folder), name, {}, is_strict=False)
        paths += [folder / file for file in (*side.for_loaders(), *side.legal())]
        paths += [path for pattern in _MODEL_FILES for path in folder.glob(pattern)]
    return paths
