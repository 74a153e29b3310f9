"""Opens a checkpoint with a real loader and runs it.

Call these functions through `isolation.isolated`, since some loaders change the state of the whole process.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from hf_mixq.hf.internals import original_conversions, unpatched_models
from hf_mixq.hf.model.key_mapping import is_pooler
from hf_mixq.hf.model.miniature import VOCABULARY
from hf_mixq.hf.model.structure import context_length, is_other_sense
from hf_mixq.hf.model.tasks import output_of
from hf_mixq.hf.model.usage import probe_ids
from hf_mixq.quant import Scheme
from hf_mixq.spec import STOCK
from hf_mixq.utils import preserved_randomness

STOCK_LOADER = "stock Transformers"
_TOLERANCE = 0.03  # relative error of a token's logits; the int4 kernels take bf16 or int8 inputs
TRIAL_TOKENS = 64


def trial_ids(text_config: Any) -> Tensor:
    return probe_ids(min(text_config.vocab_size, VOCABULARY), context_length(text_config), TRIAL_TOKENS)


@dataclass(frozen=True)
class Behaviour:
    logits: Tensor
    buffers: dict[str, Tensor]  # the buffers that no file stores, and that a loader must therefore compute
    generates: bool
    tolerance: float = _TOLERANCE

    @classmethod
    @torch.no_grad()
    def of(cls, model: PreTrainedModel, must_generate: bool = False) -> "Behaviour":
        """Runs the model, with the rounding of activations switched off, and records what it does.

        With that rounding on, a correct loader's logits would be as far from the expected ones as a faulty loader's.
        """
        for module in model.modules():
            vars(module)["quantization_enabled"] = False
        text = model.config.get_text_config()
        stored = model.state_dict()
        buffers = {name: buffer.float() for name, buffer in model.named_buffers() if name not in stored}
        ids = trial_ids(text)
        logits = output_of(model(input_ids=ids, use_cache=False))[0].float()
        model.generation_config = GenerationConfig(max_new_tokens=2, pad_token_id=0)
        try:
            model.generate(input_ids=ids[:, :4])  # decoding from a KV cache takes another code path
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
        # The median token is compared, since a near-tie in a router can send a few tokens to other experts.
        wanted = meant.logits[: len(self.logits)]
        gap = ((self.logits - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median()
        return f"its logits are off by {gap:.0%}" if gap > self.tolerance else None


@dataclass(frozen=True)
class Loader:
    name: str
    runtime: str  # the runtime that this loader tests a checkpoint for
    run: Callable[..., Behaviour]  # takes a folder, its Transformers class, `must_generate`, and options for loading
    # Says why the installed version of this loader can't load a scheme, or returns None if it can.
    objection: Callable[[Scheme], str | None] = lambda _: None


def stock_loader(finish: Callable[[Any], object] = id, **format_options: Any) -> Loader:
    """Returns a loader that calls `from_pretrained` with `format_options`, and then `finish` on the model."""

    def run(folder: Path, opener: Any, must_generate: bool, **options: Any) -> Behaviour:
        load = partial(opener.from_pretrained, folder, **format_options, **options)
        return loaded_behaviour(load, must_generate, finish)

    return Loader(STOCK_LOADER, STOCK, run)


def loaded_behaviour(load: Callable[..., Any], must_generate: bool, finish: Callable[[Any], object] = id) -> Behaviour:
    """Loads a model, calls `finish` on it, checks its keys and runs it. `load` takes `from_pretrained`'s options."""
    with original_conversions(), unpatched_models():
        with preserved_randomness():
            # This makes `torch.empty` give NaN, so that a buffer that is left unset can't be right by chance.
            torch.use_deterministic_algorithms(True, warn_only=True)
            model, info = load(output_loading_info=True)
            finish(model)
        for kind, keys in info.items():
            keys = [key for key in keys if not is_pooler(str(key))]
            if keys and kind != "unexpected_keys":
                raise ValueError(f"{kind.replace('_', ' ')}, such as {sorted(map(str, keys))[0]}")
        depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
        beyond = f"model.layers.{depth}."  # a multi-token prediction block, stored after the last real one
        stray = [
            key
            for key in info["unexpected_keys"]
            if key.endswith((".qweight", ".weight_packed")) and not is_other_sense(key) and not key.startswith(beyond)
        ]
        if stray:
            raise ValueError(f"it has no place for {min(stray)}")
        return Behaviour.of(nn.Module.float(model), must_generate)
