"""A Trainer callback that records which layers matter while a model is fine-tuned."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerState

from hf_mixq.hf.model.dense import is_dense
from hf_mixq.quant import portable_name
from hf_mixq.spec import MixqError, warn
from hf_mixq.stages.sensitivity.training import holds_training_statistics, write_training_statistics
from hf_mixq.utils.distributed import current_group
from hf_mixq.utils.io import require_new_file


class SensitivityCallback(TrainerCallback):
    """Writes activation and gradient statistics to `path`, for `MixedQuantConfig(sensitivity=path)`.

    The file is written at each checkpoint and at the end of training.

    Args:
        path: A .safetensors file.
        every: Watch one optimizer step in this many.

    Raises:
        MixqError: `every` is not a positive whole number, or, when training begins, `path` can't be written.

    Example:
        >>> Trainer(model, arguments, train_dataset=data, callbacks=[SensitivityCallback("stats.safetensors")]).train()
    """

    def __init__(self, path: str | os.PathLike[str], every: int = 4) -> None:
        if not isinstance(every, int) or every < 1:
            raise MixqError(f"every={every!r} must be a whole number of steps, at least 1.")
        self._path = Path(path)
        self._every = every
        self._layers: dict[str, nn.Module] = {}
        # A key is a layer's name and its number of inputs. The value joins four totals (batches, tokens, the gradients'
        # norms and their squares), the squared inputs by column, and the squared gradients by row.
        self._sums: dict[tuple[str, int], Tensor] = {}
        self._hooks = ExitStack()

    def on_train_begin(self, args: object, state: TrainerState, *_: object, **kwargs: Any) -> None:
        require_new_file(self._path, overwrite=True)
        if self._path.exists() and self._path.stat().st_size and not holds_training_statistics(self._path):
            raise MixqError(f"{self._path} exists, and holds no statistics of an earlier run. Choose another name.")
        self._layers = {}
        inside = None  # the prefix of the last layer taken, whose submodules are skipped
        for name, module in kwargs["model"].named_modules():
            # A module with a `base_layer` is an adapter's wrapper. It is watched in place of the frozen layer inside
            # it, which may get no gradient of its own, since the wrapper's output serves as that layer's output.
            if (is_dense(module) or hasattr(module, "base_layer")) and not (inside and name.startswith(inside)):
                self._layers[portable_name(name)] = module
                inside = f"{name}."

    def on_step_begin(self, args: object, state: TrainerState, *_: object, **kwargs: Any) -> None:
        self._hooks.close()
        if state.global_step % self._every == 0:
            for name, layer in self._layers.items():
                self._hooks.enter_context(layer.register_forward_hook(partial(self._watch, name)))

    def on_step_end(self, args: object, state: TrainerState, *_: object, **kwargs: Any) -> None:
        self._hooks.close()

    def on_save(self, args: object, state: TrainerState, *_: object, **kwargs: Any) -> None:
        self._write()

    def on_train_end(self, args: object, state: TrainerState, *_: object, **kwargs: Any) -> None:
        self._hooks.close()
        self._write()

    def _watch(self, name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        # Gradient checkpointing runs this hook twice for a batch, but only one of the two outputs gets a gradient. So
        # the statistics are summed in the output's gradient hook, `_add`, which runs once.
        if output.requires_grad and args[0].is_floating_point():
            with torch.no_grad():
                squares = args[0].flatten(0, -2).float().square().sum(0)
            output.register_hook(partial(self._add, name, squares))

    def _add(self, name: str, input_squares: Tensor, gradient: Tensor) -> None:
        gradient = gradient.detach().flatten(0, -2).float()
        output_squares = gradient.square().sum(0)
        energy = output_squares.sum()
        totals = torch.stack([torch.ones_like(energy), torch.full_like(energy, len(gradient)), energy.sqrt(), energy])
        added = torch.cat([totals, input_squares.to(gradient.device), output_squares])
        key = (name, len(input_squares))
        # The optimizer skips a step whose gradients overflow under loss scaling, so we leave those out too.
        self._sums[key] = self._sums.get(key, 0) + torch.where(energy.isfinite(), added, 0)

    def _write(self) -> None:
        group = current_group()
        merged: dict[tuple[str, int], Tensor] = {}
        for share in group.gather({key: sums.cpu().double() for key, sums in self._sums.items()}):
            for key, sums in share.items():
                merged[key] = merged.get(key, 0) + sums
        summaries = {}
        moments = {}
        for (name, columns), sums in merged.items():
            batches, tokens, norms, energies = sums[:4].tolist()
            if batches:
                inputs, outputs = (sums[4:] / tokens).tensor_split([columns])
                moments[f"{name}:input_moments"] = inputs.float()
                moments[f"{name}:output_moments"] = outputs.float()
                summaries[name] = {
                    "activation_rms_ema": float(inputs.mean().sqrt()),
                    "grad_norm_count": int(batches),
                    "grad_norm_mean": norms / batches,
                    "grad_norm_var": max(energies / batches - (norms / batches) ** 2, 0.0),
                }
        if not summaries:
            warn(f"No gradients were seen, so {self._path} was not written.")
        elif group.is_main:
            write_training_statistics(self._path, summaries, moments)
