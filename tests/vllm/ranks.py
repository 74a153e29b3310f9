"""What each rank of the newest vLLM holds after loading a checkpoint, and what it should hold."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from hf_mixq.formats import open_checkpoint

A100, H100, B200 = 80, 90, 100


class Refused(Exception):
    """vLLM raised an error."""


@dataclass(frozen=True)
class Rank:
    weights: dict  # by vLLM's name. Those of the MTP model start with "draft."
    kernels: dict  # of the packed ones
    scales: dict  # of activations and of the KV cache
    cache_bytes: int = 0  # if a context is given, and then nothing is loaded

    def differences(self, wanted):
        """The names of the weights that are absent, unloaded or not exactly those of `wanted`."""
        wrong = [name for name, one in wanted.weights.items() if not one.equal(self.weights.get(name, torch.empty(0)))]
        # Packed layers have further parameters: single numbers with defaults, and biases of zero.
        others = {name: one for name, one in self.weights.items() if name not in wanted.weights}
        return wrong + [name for name, one in others.items() if one.numel() > 1 and one.any()]


@contextmanager
def serving(python, packages, scratch):
    """Gives load(folder, ranks): a `Rank` for each. One process serves all, since it takes long to start."""
    environment = os.environ | {"PYTHONPATH": str(packages)}
    environment |= dict.fromkeys(("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"), str(scratch))
    command, log, result = [python, Path(__file__).with_name("loader.py")], scratch / "log.txt", scratch / "rank.pt"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def load_rank(**job):
        print(json.dumps(job | {"result": str(result)}), file=process.stdin, flush=True)
        assert process.stdout.readline() == "0\n", log.read_text()[-3000:]
        if "error" in (found := torch.load(result)):
            raise Refused(found["error"])
        return Rank(**found)

    def load(folder, ranks, capability=A100, mtp=False, context=None, cache="auto"):
        job = {"folder": str(folder), "ranks": ranks, "capability": capability, "mtp": mtp}
        job |= {"context": context, "cache": cache}
        return [load_rank(rank=rank, **job) for rank in range(ranks)]

    with log.open("w") as errors, subprocess.Popen(command, env=environment, stderr=errors, **pipes) as process:
        yield load


def float_twin(folder, twin):
    """A float checkpoint of the values that hf-mixq reads in `folder`. vLLM's slices of it are the ones to expect."""
    model = open_checkpoint(folder).model
    tensors = {key: tensor.read() for key, tensor in model.floats.items() if not key.endswith("_scale")}
    tensors |= {f"{name}.weight": one.matrix().dequantize().half().contiguous() for name, one in model.layers.items()}
    shutil.copytree(folder, twin, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    dropped = ("quantization_config", "transformers_weights")
    (twin / "config.json").write_text(json.dumps({key: one for key, one in model.config.items() if key not in dropped}))
    return twin
