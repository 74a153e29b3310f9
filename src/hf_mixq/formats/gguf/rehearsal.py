"""Compares llama.cpp's tokens and predictions with the model's, before the long work."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixq.formats.gguf import programs
from hf_mixq.formats.gguf.converter import Converter, ConverterFailed, convert_small_copy
from hf_mixq.formats.gguf.files import FLOAT_TYPES, LLAMA_CPP, GgufModel, write_model
from hf_mixq.formats.gguf.metadata import mended
from hf_mixq.formats.gguf.settings import SHORTEST_CONTEXT, gemma_query_scalar, has_windows, ignored_window
from hf_mixq.formats.gguf.vocabulary import PROBE
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.miniature import Cutting, NoMiniature, miniature
from hf_mixq.hf.model.runnable import in_fp32
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.settings import rope_switch, sliding_window
from hf_mixq.hf.model.structure import context_length
from hf_mixq.spec import MixqError, note
from hf_mixq.utils import cuda_precision, preserved_randomness, scratch_path

_MOST_KL = 0.001
_MOST_MISFIT = 0.015  # as a share of the logits' spread; in a trained model, that is a KL of under 0.001
_CHANCE = 4  # llama.cpp's KL may be this many times the KL that rounding the layers' inputs to 16 bits causes
_SHORT = 128  # tokens, below the length at which the small copy's rope scaling changes
_LONG = 384  # tokens, above that length
_WINDOW = 48
_MARKERS = 64
# Of the keys about the tokenizer and the model in general, only these affect llama.cpp's predictions for our text. The
# name does, since llama.cpp recognizes Phi-3's tokenizer by it.
_DECISIVE_KEYS = (
    "general.name", "tokenizer.ggml.model", "tokenizer.ggml.pre", "tokenizer.ggml.merges",
    "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token",
)  # fmt: skip


def rehearse(gguf: GgufModel, unmended: GgufModel, model: FloatModel, converter: Converter | None) -> tuple[str, ...]:
    """Refuses a model that llama.cpp would read or compute wrongly. Returns the llama.cpp build that ran it, if any.

    `unmended` is the float GGUF before we corrected its metadata. `converter` made that file, and is None if the user
    gave the file.
    """
    if not programs.is_installed():
        return ()
    with scratch_path(model.cache.root, model.cache.root) as scratch:
        scratch.mkdir(parents=True)
        try:
            fault = _token_fault(gguf, model, scratch) or _output_fault(gguf, unmended, model, converter, scratch)
        except programs.Failed as error:
            if re.search("unknown (model architecture|pre-tokenizer|tokenizer)", str(error)):
                note(f"The {LLAMA_CPP} on the PATH is older than this model, so the file is not tried in it ({error}).")
                return ()
            fault = str(error)
    if fault:
        raise MixqError(
            f"A GGUF of {model.source.origin.name} would not work in {programs.build_name()}, as a rehearsal shows: "
            f"{fault}. Upgrade {LLAMA_CPP}, give its newest checkout as base_gguf, or use another runtime."
        )
    return (programs.build_name(),)


def _token_fault(gguf: GgufModel, model: FloatModel, scratch: Path) -> str | None:
    tokenizer = model.tokenizer
    if tokenizer is None or gguf.get("tokenizer.ggml.model") not in ("llama", "gpt2", "gemma4"):
        return None
    file = scratch / "vocabulary.gguf"
    write_model(file, gguf.portable_metadata, [])
    count = len(gguf.get("tokenizer.ggml.tokens"))
    added = tokenizer.added_tokens_decoder.items()
    markers = [token.content for number, token in added if token.special and number < count]
    text = PROBE + "".join(markers[:_MARKERS])
    ours = tokenizer(text, add_special_tokens=False)["input_ids"]
    theirs = programs.token_ids(file, text, scratch)
    for at, (our, their) in enumerate(zip_longest(ours, theirs)):
        if our != their:
            shown = [tokenizer.convert_ids_to_tokens(ids[at : at + 4]) for ids in (ours, theirs)]
            return f"where Transformers reads {shown[0]}, it reads {shown[1]}"
    return None


def _output_fault(
    gguf: GgufModel, unmended: GgufModel, model: FloatModel, converter: Converter | None, scratch: Path
) -> str | None:
    """Says how llama.cpp's output differs from the model's, if it does.

    It runs a small copy of the model, which is quick and exact however large the model is. It runs the whole float GGUF
    only where no small copy can stand in for the model.
    """
    if converter and model.structure.predicts_tokens:
        with suppress(NoMiniature, ConverterFailed):
            return _small_copys_fault(model, converter, scratch)
    file = _as_file(gguf, unmended, scratch)
    if not model.structure.predicts_tokens:
        programs.run_briefly(file)
        return None
    has_experts = any(layer.expert_group for layer in model.structure.layers)
    for ids, theirs in _llama_cpp_predictions(file, model.runner.text_config, scratch):
        ours, noisy = _predictions(model.runner, ids, FLOAT_TYPES[gguf.tensors["token_embd.weight"].type])
        divergence = _divergence(ours, theirs, has_experts)
        if not divergence < _MOST_KL + _CHANCE * _divergence(ours, noisy, has_experts):
            return f"its predictions are off by a KL of {divergence:.2g}"
    return None


@torch.no_grad()
def _small_copys_fault(model: FloatModel, converter: Converter, scratch: Path) -> str | None:
    window = _WINDOW if has_windows(model.runner.text_config) else None
    # The copy keeps the model's depth, since llama.cpp recognizes some models by it. It keeps the vocabulary too, since
    # the converter needs the real tokenizer.
    cutting = Cutting(window, SHORTEST_CONTEXT, keeps_depth_and_vocabulary=True, finish=_as_llama_cpp_runs_it)
    with preserved_randomness():
        torch.manual_seed(0)
        small = miniature(model.runner.model, model.structure, cutting)
    config = small.config.get_text_config()
    convert_small_copy(small, model, converter, scratch / "small.gguf")
    unmended = GgufModel.open(scratch / "small.gguf")
    file = _as_file(mended(unmended, model, config), unmended, scratch)
    for ids, theirs in _llama_cpp_predictions(file, config, scratch):
        ours = small(input_ids=ids[None], use_cache=False).logits[0, len(ids) // 2 : -1]
        misfit = _misfit(ours, theirs)
        if not misfit < _MOST_MISFIT:
            return f"its logits for a small copy of the model are off by {misfit:.1%}"
    return None


def _as_llama_cpp_runs_it(config: dict[str, Any]) -> dict[str, Any]:
    """Sets the small copy's config to the values that llama.cpp assumes for two settings.

    The real model's values were accepted, but at the copy's sizes they would make the logits differ from llama.cpp's.
    """
    if "query_pre_attn_scalar" in config and config["model_type"].startswith(("gemma2", "gemma3_")):
        return config | {"query_pre_attn_scalar": gemma_query_scalar(config)}
    if config["model_type"] == "gpt_oss":
        return config | {"rope_parameters": config["rope_parameters"] | {"truncate": True}}
    return config


def _as_file(gguf: GgufModel, unmended: GgufModel, scratch: Path) -> Path:
    """Returns a file of `gguf` for llama.cpp to run.

    A new file may take a hundred gigabytes. So the existing file, `unmended`, is used unless our corrections to it
    changed what llama.cpp computes, or it lacks tensors.
    """

    def essence(file: GgufModel) -> object:
        metadata = {
            key: datum
            for key, datum in file.metadata.items()
            if key in _DECISIVE_KEYS or not key.startswith(("tokenizer.", "general."))
        }
        return metadata, len(file.get("tokenizer.ggml.tokens") or ()), file.tensors

    if essence(gguf) == essence(unmended) and not gguf.is_thin:
        return gguf.files[0]
    write_model(scratch / "mended.gguf", gguf.portable_metadata, gguf.tensors.values())
    return scratch / "mended.gguf"


def _llama_cpp_predictions(file: Path, config: Any, scratch: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields tokens with llama.cpp's log-probabilities, for a short text and perhaps for a long one.

    The long one is tried if it would outgrow a sliding window or change the rope's scaling.
    """
    most = ignored_window(config) or context_length(config) or _LONG
    lengths = [_SHORT]
    switches = (sliding_window(config), rope_switch(config))
    if most > _SHORT and any(switch and _SHORT // 2 < switch < _LONG for switch in switches):
        lengths.append(_LONG)
    for length in lengths:
        count = min(length, most)
        text = f"{PROBE} " * (2 + count // 32)  # llama-perplexity needs twice as many tokens as it runs
        yield programs.log_probabilities(file, text, scratch, count)


@cuda_precision("ieee")
def _predictions(runner: Runner, ids: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Returns the logits in fp32, and again with each layer's inputs rounded to `dtype`, as in llama.cpp."""
    runner = in_fp32(runner)
    with runner.shell() as shell:
        exact = shell.enter([ids[None]])
        noisy = exact.fork()
        for index in range(runner.structure.depth):
            block = runner.open(index)
            exact.advance(block, index)
            for module in runner.matmul_modules(block, runner.structure.by_block[index]).values():
                module.register_forward_pre_hook(lambda _, args: (args[0].to(dtype).to(args[0].dtype), *args[1:]))
            noisy.advance(block, index)
        last_states = (stream.hidden[0].get()[0, len(ids) // 2 : -1] for stream in (exact, noisy))
        return [shell.logits(hidden).cpu() for hidden in last_states]


def _floored(logits: Tensor, other: Tensor) -> Tensor:
    """Cuts logits to the vocabulary that `other` has too, and clamps them as llama.cpp does when it stores them."""
    logits = logits[:, : other.shape[1]]
    return logits.maximum(logits.amax(-1, keepdim=True) - 16)


def _divergence(ours: Tensor, theirs: Tensor, has_experts: bool) -> float:
    """Returns the mean KL. With experts it skips the worst tokens, which a router's near-tie may have rerouted."""
    ours = _floored(ours, theirs).log_softmax(-1)
    theirs = _floored(theirs, ours).log_softmax(-1)
    by_token = (ours.exp() * (ours - theirs)).sum(-1).msort()
    return float(by_token[: len(by_token) * 9 // 10 if has_experts else None].mean())


def _misfit(ours: Tensor, theirs: Tensor) -> float:
    """Returns the logits' error as a share of their spread.

    The quantile leaves out the worst tokens, which a near-tie in a router may have sent to other experts.
    """
    ours = _floored(ours, theirs)
    errors = ours - theirs[:, : ours.shape[1]]
    return float((errors.std(-1) / ours.std(-1)).quantile(0.8))
