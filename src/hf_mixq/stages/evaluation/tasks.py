"""Scores from lm-evaluation-harness, which is an optional extra."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from hf_mixq.hf.errors import refusing
from hf_mixq.hf.model.runner import ModelShell
from hf_mixq.hf.model.variant import Variant
from hf_mixq.spec import MixqError, suggest
from hf_mixq.spec.reports import TaskScore
from hf_mixq.utils import preserved_randomness, read_text

Scores = dict[tuple[str, str], Any]  # by task and metric
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def _blamed_on(names: Sequence[str]) -> AbstractContextManager[None]:
    return refusing(f"--tasks: lm-eval could not load or run {', '.join(names)}", "Check its settings and its data.")


class Tasks:
    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        """Fetches the tasks' data now, so that a wrong name or file is refused before the long work."""
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise MixqError('--tasks needs lm-eval. Install it with: pip install "hf-mixq[tasks]"') from error
        names = list(dict.fromkeys(map(os.path.expanduser, names)))
        for name in names:
            if name.endswith((".yaml", ".yml")) and not os.path.isfile(name):
                raise MixqError(f"--tasks: {name} is not there. Give a task's YAML file, or its name.")
        with _blamed_on(names):
            files = {name: yaml.load(read_text(Path(name)), yaml.BaseLoader) for name in names if os.path.isfile(name)}
            # A group's members are defined in other files, so its folder is searched too.
            groups = {name: settings["group"] for name, settings in files.items() if "group" in settings}
            folders = [Path(name).parent for name in groups]
            # Listing lm-eval's built-in tasks reads thousands of files, so it is skipped where none can be meant.
            needs_built_in = bool(groups) or len(files) < len(names)
            self._manager = TaskManager(include_path=folders, include_defaults=needs_built_in)
        self._limit = limit
        known = {name.lower(): name for name in self._manager.all_tasks}
        for name in names:
            if name.lower() not in known and name not in files:
                raise MixqError(f"--tasks: lm-eval has no task {name!r}.{suggest(name, known.values())}")
        self._names = [groups.get(name, name) if name in files else known[name.lower()] for name in names]
        with _blamed_on(names):
            loaded = self._manager.load(self._names)
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise MixqError(f"--tasks: {name} runs code that the model writes. Run it with lm-eval itself.")

    @preserved_randomness()
    def score(self, model: nn.Module, tokenizer: Any, batch_size: int) -> Scores:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        wrapped = HFLM(pretrained=model, tokenizer=tokenizer, batch_size=batch_size, backend="causal")
        is_chat = bool(tokenizer.chat_template)
        chat = {"apply_chat_template": is_chat, "fewshot_as_multiturn": is_chat}
        with _blamed_on(self._names):
            output = simple_evaluate(
                wrapped, tasks=self._names, task_manager=self._manager, limit=self._limit, log_samples=False, **chat
            )
        subtasks = {part for listed in output.get("group_subtasks", {}).values() for part in listed}
        scores: Scores = {}
        for task, row in output["results"].items():
            if task in subtasks:
                continue
            for key, value in row.items():
                metric, comma, kind = key.partition(",")
                if comma and not metric.endswith("_stderr") and _number(value) is not None:
                    error = _number(row.get(f"{metric}_stderr,{kind}"))
                    title = metric if kind == "none" else f"{metric}, {kind}"
                    scores[task, title] = {
                        **_about(task, output),
                        "metric": title,
                        "value": float(value),
                        "stderr": error,
                        "chat_template": is_chat,
                    }
        return scores


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _about(task: str, output: Mapping[str, Any]) -> dict[str, Any]:
    def leaves(name: str) -> list[str]:
        return [leaf for part in output.get("group_subtasks", {}).get(name) or () for leaf in leaves(part)] or [name]

    members = leaves(task)
    first = members[0]
    data = str(output["configs"][first].get("dataset_path"))
    is_public = _HUB_ID.fullmatch(data) and not os.path.exists(data)
    examples = sum(output["n-samples"][leaf]["effective"] for leaf in members)
    return {
        "task": task,
        "dataset": data if is_public else task,
        "shots": output["n-shot"][first],
        "examples": examples,
    }


def beside_float(scores: Scores, floats: Scores) -> list[TaskScore]:
    return [
        score | {"float_value": floats[key]["value"], "float_stderr": floats[key]["stderr"]}
        for key, score in scores.items()
        if key in floats
    ]


def whole_model(variant: Variant) -> nn.Module:
    """Returns a model that lm-eval can call, in fp32 on a CPU."""
    runner = variant.runner
    opener = variant.opener
    if not opener and runner.offloaded:  # the model itself reports "meta" as its device, so lm-eval gets a shell's copy
        return ModelShell(runner, {}).model
    if not opener and (runner.device.type != "cpu" or runner.model.dtype == runner.dtype):
        return runner.model
    special = {runner.model.get_submodule(name): module for name, module in (variant.ends or {}).items()}
    special |= {block: opener(index).to(runner.device) for index, block in enumerate(runner.blocks) if opener}
    return runner.materializer()(runner.model, special)
