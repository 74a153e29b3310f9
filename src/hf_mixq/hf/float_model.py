"""Opens the float model, which every stage reads and none changes."""

import copy
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoProcessor, PreTrainedModel

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.errors import refusing
from hf_mixq.hf.identity import WeightsDigest, code_digest
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.auto import refuse_encoder_decoder
from hf_mixq.hf.model.finite import WeightCheck
from hf_mixq.hf.model.key_mapping import KeyMapping, as_stored, map_keys
from hf_mixq.hf.model.memory import device_reserve
from hf_mixq.hf.model.offload import compute_device, share_host_weights
from hf_mixq.hf.model.prefetch import Prefetcher
from hf_mixq.hf.model.runnable import require_replay
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import ModelStructure, context_length, find_structure, is_other_sense
from hf_mixq.hf.model.tasks import Task, pooling_of
from hf_mixq.hf.model.usage import as_observed, probe_ids
from hf_mixq.hf.saved_config import add_stop_tokens
from hf_mixq.hf.sources.origin import Origin, WeightSource, overlaid
from hf_mixq.hf.sources.released import ReleasedLayers
from hf_mixq.hf.sources.side_files import PROCESSOR_FILES, TEMPLATE
from hf_mixq.hf.sources.tokenizers import load_tokenizer, require_sound_template, saved_files, stop_tokens
from hf_mixq.spec import MixqError, listing, warn
from hf_mixq.spec.settings import LoadingSettings
from hf_mixq.utils import ProcessGroup, StoredTensor, TensorInfo, cache_root, fingerprint
from hf_mixq.utils.cache_index import ModelCache, prune
from hf_mixq.utils.distributed import process_group
from hf_mixq.utils.io import require_writable


@dataclass(frozen=True)
class FloatModel:
    runner: Runner
    source: WeightSource
    names: KeyMapping
    side_files: Mapping[str, bytes]  # by file name: the contents that will be saved beside the weights
    cache: ModelCache  # keyed by a fingerprint of the weights and of all else that decides what the model computes
    group: ProcessGroup
    tokenizer: Any = None
    weights_digest: str | None = None
    # What a format has worked out about the model, so that the next size of a family needn't do it again.
    known: dict[object, Any] = field(default_factory=dict)

    @property
    def structure(self) -> ModelStructure:
        return self.runner.structure

    def with_structure(self, structure: ModelStructure) -> "FloatModel":
        return replace(self, runner=self.runner.with_structure(structure))


def open_float_model(
    model: PreTrainedModel, source: WeightSource, loading: LoadingSettings, seq_len: int, for_gptq: bool
) -> tuple[FloatModel, Encoder]:
    """Refuses a model that lacks weights or a tokenizer, or whose blocks can't be replayed."""
    origin = source.origin
    names = map_keys(model, source.tensors)
    refuse_encoder_decoder(origin.config, origin.name)
    if missing := names.absent(model):
        raise MixqError(f"{origin.name} lacks {listing(missing, 3)}, which would be random. Download it again.")
    structure = with_pooling(as_stored(find_structure(model), names), model, origin)
    names = without_leftovers(names, model, structure.task)
    cache = cache_root(loading.cache_dir)
    require_writable(cache)
    cache.mkdir(parents=True, exist_ok=True)
    devices = set(map(compute_device, model.get_submodule(structure.block_list).children()))
    reserve = max(map(reserve_for(model, structure, seq_len, for_gptq), devices))
    store = ActivationCache(cache, reserve, "disk" in getattr(model, "hf_device_map", {}).values())
    share_host_weights(model, cache, process_group())
    runner = Runner(model, structure, store, _prefetcher(model, structure, names))
    encoder = encoder_for(runner, origin, loading, fitted_length(seq_len, runner.context))
    digest = WeightsDigest()
    check = WeightCheck(model, digest.add)
    seen = require_replay(runner, probe_ids(encoder.vocabulary, encoder.length), check.read)
    check.finish(names.unloaded)
    structure = ReleasedLayers(as_observed(structure, seen), names).marked()
    follow_stop_tokens(model, origin, encoder, loading)
    settings = {**model.config.to_dict(), "quantization_config": None, "_name_or_path": None}
    arithmetic = (model.dtype, runner.device.type, torch.__version__, transformers.__version__)
    code = code_digest(model, origin.side_files)
    identity = fingerprint(source.fingerprint, type(model).__name__, structure.pooling, settings, arithmetic, code)
    model_cache = ModelCache(cache, identity)
    model_cache.register(origin.name, _deciding_files(origin))
    prune(cache)
    files = saved_side_files(origin, encoder, loading.tokenizer)
    opened = FloatModel(runner, source, names, files, model_cache, process_group(), encoder.tokenizer, str(digest))
    return opened.with_structure(structure), encoder


def _prefetcher(model: PreTrainedModel, structure: ModelStructure, names: KeyMapping) -> Prefetcher:
    """Covers the blocks' weights that are read from the source's files at each use."""
    state = model.state_dict()
    by_block: dict[int, list[StoredTensor]] = defaultdict(list)
    prefix = f"{structure.block_list}."
    for key, sources in (names.direct | names.merged).items():
        number = key.removeprefix(prefix).partition(".")[0]
        if key.startswith(prefix) and number.isdecimal() and state[key].is_meta:
            stored = (part for source in sources if isinstance(source, StoredTensor) for part in source.in_files)
            by_block[int(number)] += (part for part in stored if part.file.suffix == ".safetensors")
    return Prefetcher(by_block)


def _deciding_files(origin: Origin) -> list[Path]:
    """Returns the source's files that define the model: if one changes, its cache entries are stale."""
    patterns = ("*.safetensors", "*model*.bin", "*.py", "config.json", "adapter_config.json")
    return [file for folder in origin.folders for pattern in patterns for file in folder.glob(pattern)]


def is_causal_mask(tensor: TensorInfo) -> bool:
    return len(tensor.shape) == 4 and tensor.shape[:2] == (1, 1) and "bias" in tensor.key


def without_leftovers(names: KeyMapping, model: PreTrainedModel, task: Task) -> KeyMapping:
    """Drops the stored tensors that no runtime reads: causal masks, and a classifier's former language head."""

    def is_kept(tensor: TensorInfo) -> bool:
        return not is_causal_mask(tensor) and (task != Task.SCORE or tensor.key.startswith(model.base_model_prefix))

    return replace(names, unloaded=list(filter(is_kept, names.unloaded)))


def reserve_for(
    model: PreTrainedModel, structure: ModelStructure, seq_len: int, for_gptq: bool
) -> Callable[[torch.device], int]:
    text = model.config.get_text_config()
    return partial(
        device_reserve, structure, text, min(seq_len, context_length(text) or seq_len), model.dtype, for_gptq
    )


def fitted_length(seq_len: int, context: int | None) -> int:
    if context and seq_len > context:
        warn(f"seq_len={seq_len} is past the model's context; using {context}.")
    return min(seq_len, context or seq_len)


def with_pooling(structure: ModelStructure, model: PreTrainedModel, origin: Origin) -> ModelStructure:
    is_pooled = structure.task == Task.EMBEDDING
    return replace(structure, pooling=pooling_of(model.config, origin.side_files)) if is_pooled else structure


def encoder_for(runner: Runner, origin: Origin, loading: LoadingSettings, length: int = 512) -> Encoder:
    given = loading.tokenizer
    trust_remote_code = loading.trust_remote_code
    tokenizer = origin.tokenizer(trust_remote_code) if given is None else _given(origin, given, trust_remote_code)
    require_sound_template(tokenizer, origin.name)

    @functools.cache
    def processor() -> Any:
        if hasattr(given, "image_processor"):
            return given
        problem = f"The dataset has images, but the processor of {origin.name} doesn't load"
        with refusing(problem, "Install what it needs, or pass one as tokenizer=."), origin.side_folder() as folder:
            return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)

    model = runner.model
    task = runner.structure.task
    has_processor = any(map(is_other_sense, runner.structure.modules)) and (
        hasattr(given, "image_processor") or bool(origin.side_files.keys() & PROCESSOR_FILES)
    )
    return Encoder(
        tokenizer,
        len(model.get_input_embeddings().get_parameter("weight")),
        task,
        reads_pairs=task == Task.SCORE and model.config.num_labels == 1,
        processor=processor if has_processor else None,
        keep=lambda tensor: runner.store.put(tensor).get,
        context=runner.context,
        length=length,
    )


def _given(origin: Origin, given: Any, trust_remote_code: bool) -> Any:
    is_name = isinstance(given, str | os.PathLike)
    tokenizer = load_tokenizer(given, trust_remote_code, given) if is_name else getattr(given, "tokenizer", given)
    if not tokenizer.chat_template:  # the source or a given processor may have a template instead
        inherited = overlaid(origin.side_files, saved_files(tokenizer), origin.config).get(TEMPLATE, b"").decode()
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = getattr(given, "chat_template", None) or inherited or None
    return tokenizer


def saved_side_files(origin: Origin, encoder: Encoder, given: Any) -> dict[str, bytes]:
    """Returns the source's side files, in which those of a given tokenizer or processor replace the originals."""
    if given is None:
        return origin.side_files
    of_processor = saved_files(given) if hasattr(given, "tokenizer") else {}
    return overlaid(origin.side_files, of_processor | saved_files(encoder.tokenizer), origin.config)


def follow_stop_tokens(model: PreTrainedModel, origin: Origin, encoder: Encoder, loading: LoadingSettings) -> None:
    """Adds the tokenizer's stop tokens to the model's configs.

    A fine-tune may end its turns with a token that its base model's configs don't list.
    """
    if encoder.task != Task.TEXT or (loading.tokenizer is None and origin.base is None):
        return
    before = None
    with suppress(MixqError):  # the base has no tokenizer of its own
        before = stop_tokens((origin.base or origin).tokenizer(loading.trust_remote_code))
    tokens = stop_tokens(encoder.tokenizer)
    if tokens != before:
        add_stop_tokens(model, tokens)
