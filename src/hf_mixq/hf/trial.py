"""Opens a checkpoint with a real loader and runs it. Call these in isolation: auto-round changes the process."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor, nn
from transformers import AutoRoundConfig, GenerationConfig, PreTrainedModel

from hf_mixq.api.load import open_packed
from hf_mixq.formats import format_of
from hf_mixq.formats.common.checkpoint import CONFIG
from hf_mixq.hf.model.key_mapping import is_pooler, original_conversions
from hf_mixq.hf.model.miniature import VOCABULARY
from hf_mixq.hf.model.probe import probe_ids
from hf_mixq.hf.model.structure import context_length
from hf_mixq.hf.model.tasks import output_of
from hf_mixq.utils.io import read_json
from hf_mixq.utils.process_state import preserved_randomness

STOCK, OURS, MLX_LM = "stock Transformers", "hf_mixq.load", "mlx-lm"
_TOLERANCE = 0.03  # of a token's logits; the int4 kernels take bf16 or int8 inputs


@dataclass(frozen=True)
class Behaviour:
    logits: Tensor
    buffers: dict[str, Tensor]  # those that are in no file, which a loader must work out
    generates: bool

    @classmethod
    @torch.no_grad()
    def of(cls, model: PreTrainedModel, must_generate: bool = False) -> "Behaviour":
        text, stored = model.config.get_text_config(), model.state_dict()
        buffers = {name: buffer.float() for name, buffer in model.named_buffers() if name not in stored}
        ids = probe_ids(min(text.vocab_size, VOCABULARY), context_length(text))
        logits = output_of(model(input_ids=ids, use_cache=False))[0].float()
        model.generation_config = GenerationConfig(max_new_tokens=2, pad_token_id=0)
        try:
            model.generate(input_ids=ids[:, :4])  # decoding from a cache is other code
        except Exception:
            if must_generate:
                raise
            return cls(logits, buffers, False)
        return cls(logits, buffers, True)

    def difference(self, meant: "Behaviour | None") -> str | None:
        for name, buffer in self.buffers.items():
            wanted = meant.buffers.get(name) if meant else None
            if buffer.isnan().any() or (
                wanted is not None and wanted.shape == buffer.shape and not buffer.allclose(wanted, 0.01, 1e-3)
            ):
                return f"it leaves {name} unset"
        if not self.logits.isfinite().all():
            return "its logits are not finite"
        if meant is None:
            return None
        # A near-tie in a router can send a few tokens to other experts.
        gap = ((self.logits - meant.logits).norm(dim=-1) / meant.logits.norm(dim=-1)).median()
        return f"its logits are off by {gap:.0%}" if gap > _TOLERANCE else None


def import_stock_loader() -> None:
    """It takes seconds, which several trials then share."""
    importlib.import_module("auto_round.inference.convert_model")


def has_compressed_tensors() -> bool:
    """Older releases, which vLLM pins, pack 3, 5, 6 and 7 bits in another way."""
    return is_installed("compressed_tensors") and Version(version("compressed-tensors")) >= Version("0.21")


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def run_mlx(folder: Path, text_config: Any) -> Behaviour:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, ids = load_model(folder)[0], probe_ids(min(text_config.vocab_size, VOCABULARY), context_length(text_config))
    model.set_dtype(mx.float32)
    return Behaviour(torch.tensor(np.array(model(mx.array(ids.numpy()))[0])), {}, True)


def run_loader(loader: str, opener: Any, folder: Path, must_generate: bool, **options: Any) -> Behaviour:
    """`opener` is the class whose `from_pretrained` users call."""
    with original_conversions(), _unpatched_models():
        load, stored = partial(opener.from_pretrained, folder), format_of(read_json(folder / CONFIG), folder)
        with _poisoned_memory():
            if loader == OURS:
                model, info = open_packed(folder, load, dtype=torch.float32, output_loading_info=True, **options)
            else:
                options |= {"quantization_config": AutoRoundConfig()} if stored.loader_config else {}
                dtype = torch.float32 if stored.is_translated else torch.float16  # as auto-round would force
                model, info = load(dtype=dtype, output_loading_info=True, **options)
        for kind, keys in info.items():
            keys = [key for key in keys if not is_pooler(str(key))]
            if keys and kind != "unexpected_keys":
                raise ValueError(f"{kind.replace('_', ' ')}, such as {sorted(map(str, keys))[0]}")
        if stray := [key for key in info["unexpected_keys"] if key.endswith((".qweight", ".weight_packed"))]:
            raise ValueError(f"it has no place for {min(stray)}")
        return Behaviour.of(nn.Module.float(model), must_generate)


@contextmanager
def _poisoned_memory() -> Iterator[None]:
    """`torch.empty` gives NaN, so that a buffer that is left unset can't be right by chance."""
    with preserved_randomness():
        torch.use_deterministic_algorithms(True, warn_only=True)
        yield


@contextmanager
def _unpatched_models() -> Iterator[None]:
    """auto-round replaces functions of some models' code, which without a fork would break the user's float model."""
    code = {module: dict(vars(module)) for name, module in list(sys.modules.items()) if ".modeling_" in name}
    try:
        yield
    finally:
        for module, names in code.items():
            vars(module).update(names)
