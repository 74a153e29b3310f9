"""Everything that is settled, and can be refused, before the long work: then measuring and pricing."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_mixq.allocation.plans import Problem, Sensitivities
from hf_mixq.allocation.units import Rules, build_units
from hf_mixq.calibration.collect import Sampling, measure
from hf_mixq.calibration.self_generation import generated_samples
from hf_mixq.calibration.statistics import Measurement
from hf_mixq.calibration.training_io import TrainedLayer, read_training_statistics
from hf_mixq.config import SENSITIVITIES, MixedQuantConfig, rules_of
from hf_mixq.data.load import describe
from hf_mixq.data.samples import SampleBuffer, blended
from hf_mixq.data.tokenize import Encoder, dataset_samples
from hf_mixq.errors import MixqError, listing, warn
from hf_mixq.formats.runtimes import head_split_objection
from hf_mixq.model.activation_cache import ActivationCache
from hf_mixq.model.key_mapping import KeyMapping, as_stored, map_keys, other_bytes
from hf_mixq.model.runner import Runner
from hf_mixq.model.source import TOKENIZER_FILES, Source, is_one_of, load_tokenizer, read_files
from hf_mixq.model.structure import ModelStructure, find_structure
from hf_mixq.sensitivity.fisher import fisher_sensitivities
from hf_mixq.sensitivity.kl import kl_sensitivities
from hf_mixq.sensitivity.training import match_layers, training_sensitivities
from hf_mixq.utils.cache import cache_root
from hf_mixq.utils.distributed import join_process_group
from hf_mixq.utils.io import fingerprint, require_writable

SELF_GENERATED = "written by the model itself"
_MOST_ROUNDS = 8
_PROBE_TOKENS = 16
_LEAST_GRADIENT_TOKENS = 4096  # a quarter of the rows go through the backward pass, but no fewer tokens than this


def pose_problem(model: PreTrainedModel, structure: ModelStructure, names: KeyMapping, rules: Rules) -> Problem:
    text = model.config.get_text_config()
    heads = (getattr(text, key, None) for key in ("num_attention_heads", "num_key_value_heads"))
    if objection := head_split_objection(*heads, ways=rules.tensor_parallel):
        raise MixqError(f"tensor_parallel={rules.tensor_parallel} doesn't fit this model: {objection}.")
    if structure.tied and any(pattern == structure.head for pattern in rules.overrides):
        raise MixqError(f'{structure.head} is tied to {structure.embedding}. Pin that instead, with runtime="hf-mixq".')
    units = build_units(structure.layers, rules, structure.modules, structure.head if structure.tied else None)
    return Problem(units, rules, other_bytes(model, structure, names, not rules.runtime.is_native))


def fitted_length(seq_len: int, context: int | None) -> int:
    if context and seq_len > context:
        warn(f"seq_len={seq_len} is past the model's context; using {context}.")
    return min(seq_len, context or seq_len)


@dataclass(frozen=True)
class Pricing:
    predicted: Sensitivities  # as KL
    deciding: Sensitivities  # what the allocator goes by; the same unless they come from training


class Job:
    """One loaded float model with one config."""

    def __init__(self, model: PreTrainedModel, config: MixedQuantConfig, source: Source) -> None:
        self.model, self.config, self.source = model, config, source
        self.group = join_process_group()
        self.names = map_keys(model, source.tensors)
        if missing := self.names.absent(model):
            raise MixqError(f"{source.name} lacks {listing(missing, 3)}, which would be random. Download it again.")
        self.structure = as_stored(find_structure(model), self.names)
        self.problem = pose_problem(model, self.structure, self.names, rules_of(config))
        self.cache = cache_root(config.cache_dir)
        require_writable(self.cache)
        self.cache.mkdir(parents=True, exist_ok=True)
        self.runner = Runner(model, self.structure, ActivationCache(self.cache))
        self.seq_len = fitted_length(config.seq_len, self.runner.context)
        self.trained: dict[str, TrainedLayer] | None = None
        if config.sensitivity not in SENSITIVITIES:
            found = read_training_statistics(Path(config.sensitivity))
            self.trained = match_layers(found, self.structure.layers, self.structure.modules)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        given, trust = self.config.tokenizer, self.config.trust_remote_code
        if given is None:
            return self.source.tokenizer(trust)
        return (
            load_tokenizer(given, trust) if isinstance(given, str | os.PathLike) else getattr(given, "tokenizer", given)
        )

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer, len(self.model.get_input_embeddings().get_parameter("weight")))

    @cached_property
    def companions(self) -> dict[str, bytes]:
        """The source's other files, with those of the given tokenizer in place of its own."""
        if self.config.tokenizer is None:
            return self.source.companions
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            kept = {name: data for name, data in self.source.companions.items() if not is_one_of(name, TOKENIZER_FILES)}
            return kept | read_files(Path(folder), TOKENIZER_FILES)

    @cached_property
    def identity(self) -> str:
        """Stands for the weights and for everything else that decides what the model computes."""
        settings = {**self.model.config.to_dict(), "quantization_config": None, "_name_or_path": None}
        arithmetic = (self.model.dtype, self.runner.device.type, torch.__version__, transformers.__version__)
        return fingerprint(self.source.identity(), type(self.model).__name__, settings, arithmetic)

    @property
    def dataset_name(self) -> str:
        if self.config.dataset is None:
            return SELF_GENERATED
        added = f" and {self.config.written_samples} rows {SELF_GENERATED}" if self.config.written_samples else ""
        return describe(self.config.dataset) + added

    @cached_property
    def sampling(self) -> Sampling:
        config = self.config
        count = config.num_samples + config.written_samples
        most = self._most_given + config.written_samples
        for_gptq = config.rounding == "feedback"
        least = -(-_LEAST_GRADIENT_TOKENS // self.seq_len)
        gradients = min(config.gradient_samples or max(least, count // 4), count)
        return Sampling(count, most, gradients, self.seq_len, config.seed, config.batch_size, for_gptq)

    @property
    def _most_given(self) -> int:
        return self.config.max_samples or _MOST_ROUNDS * self.config.num_samples

    def _written(self, count: int) -> Iterator[Tensor]:
        where: dict[str, Any] = {"identity": self.identity, "cache": self.cache, "group": self.group}
        return generated_samples(
            self.runner, self.encoder, count=count, length=self.seq_len, seed=self.config.seed, **where
        )

    @cached_property
    def _given(self) -> SampleBuffer:
        """The rows that `num_samples` counts."""
        config, length = self.config, self.seq_len
        if config.dataset is None:
            return SampleBuffer(self._written(config.num_samples))
        most = self._most_given if any(layer.expert_group for layer in self.structure.layers) else config.num_samples
        return SampleBuffer(
            dataset_samples(
                config.dataset, self.encoder, column=config.text_column, length=length, most=most, seed=config.seed
            )
        )

    @cached_property
    def supply(self) -> SampleBuffer:
        if not (added := self.config.written_samples):
            return self._given
        return SampleBuffer(
            blended(self._given, self.config.num_samples, itertools.islice(self._written(added), added))
        )

    def verify(self) -> None:
        """Fails early for an architecture that can't be replayed."""
        count = min(_PROBE_TOKENS, self.seq_len)
        self.runner.verify((torch.arange(count)[None] * 7 + 11) % self.encoder.vocabulary)

    def first_samples(self) -> list[Tensor]:
        wanted = self.config.num_samples
        rows = self._given.first(wanted)
        tokens = sum(map(len, rows))
        if not rows:
            raise MixqError(
                f"dataset ({describe(self.config.dataset)}) holds no text. Give some, or leave it out and the model "
                "writes its own."
            )
        if (count := len(rows) + self.config.written_samples) < self.group.size:
            raise MixqError(f"{count} samples can't be shared by {self.group.size} processes. Give more samples.")
        if tokens < wanted * self.seq_len:
            warn(
                f"The dataset gives {tokens} tokens in {len(rows)} samples, where {wanted} × {self.seq_len} = "
                f"{wanted * self.seq_len} were asked for. Quality may suffer."
            )
        return self.supply.first(self.sampling.num_samples)

    def measure(self) -> Measurement:
        # An imatrix may go to other tools, so it is of the text as given.
        swappable = self.encoder.ordinary if self.sampling.for_gptq else self.encoder.ordinary[:0]
        return measure(self.runner, self.supply, self.sampling, swappable, self.identity, self.cache, self.group)

    def price(self, problem: Problem, measurement: Measurement) -> Pricing:
        predicted = fisher_sensitivities(self.runner, problem.units, measurement, self.config.rounding)
        if self.config.sensitivity == "kl":
            predicted = kl_sensitivities(self.runner, problem.units, measurement, predicted, self.cache)
        deciding = (
            predicted if self.trained is None else training_sensitivities(self.runner, problem.units, self.trained)
        )
        # Machines may round differently, and every process must arrive at the same plan.
        return self.group.on_main(lambda: Pricing(predicted, deciding))
