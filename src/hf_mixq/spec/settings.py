"""The frozen settings that each stage reads, and what each effort stands for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_mixq.spec.names import SchemeName, Width

# Models are refined only under this many bits per weight. Above it, refinement takes a quarter of the run's time and
# buys nothing.
_REFINED_BELOW = 4
DEFAULT_BPW = 4.5
# These types round their inputs too, so coarsely that one outlier harms the inputs that share its scale.
COARSE_INPUTS = frozenset({"NVFP4", "MXFP4", "W8A8"})


_SAMPLES_A_GRADIENT = 8  # one in this many calibration samples goes through the backward pass


@dataclass(frozen=True)
class Effort:
    rounding: str = "gptq"
    samples: int = 128  # the number of calibration samples to start with
    overfit: float = 0.1  # samples are added until GPTQ's error is at most this share above that with unlimited text
    tokens_a_column: int = 16  # no samples are added past this many tokens for each column of the widest layer
    written_share: int = 0  # how many samples the model generates itself, for each sample from the dataset
    dataset_weight: int = 1  # how much a dataset's sample counts, where one that the model generated counts 1
    gradient_tokens: tuple[int, int] = (4096, 16_384)  # the fewest and the most tokens for the backward pass
    scales_channels: bool = False
    # How many samples of hf-mixq's built-in text to evaluate on; None for the usual number.
    held_out_samples: int | None = None
    samples_a_refining: int = 0  # calibration samples for each sample that refinement trains on; 0 for no refinement

    def refining_samples(self, samples: int, bpw: float) -> int:
        if self.samples_a_refining and bpw < _REFINED_BELOW:
            return max(samples // self.samples_a_refining, 1)
        return 0


EFFORTS = {
    "fast": Effort("imatrix", samples=16, tokens_a_column=0, gradient_tokens=(1024, 16_384), held_out_samples=16),
    "default": Effort(),
    "best": Effort(
        overfit=0.025,
        tokens_a_column=64,
        written_share=5,
        dataset_weight=3,
        gradient_tokens=(16_384, 32_768),
        scales_channels=True,
        samples_a_refining=3,
    ),
}


@dataclass(frozen=True)
class Target:
    """Holds one budget. `vram` and `ram` may be set together, and a preset may have its size or bit rate too."""

    bpw: float | None = None
    size: int | None = None
    max_kl: float | None = None
    plan: str | None = None
    preset: str | None = None
    vram: int | None = None
    ram: int | None = None

    @property
    def counts_bytes(self) -> bool:
        """Whether the user gave the budget in bytes, as a size or as memory, so that all tensors count against it."""
        return bool((self.size or self.vram or self.ram) and not self.preset)


@dataclass(frozen=True)
class Candidates:
    """What decides the schemes that each layer may take."""

    runtime: str
    format: str | None  # None for the runtime's default
    widths: tuple[Width, ...] | None
    group_sizes: tuple[int, ...]
    pins: Mapping[str, SchemeName]
    skip: tuple[str, ...]
    floors: Mapping[str, Width]
    tensor_parallel: int | None
    weighs_speed: bool
    base_file: Path | None
    is_uniform: bool = False  # whether a preset allows only one type; each layer then takes its smallest scheme
    has_projector: bool = True


@dataclass(frozen=True)
class CalibrationSettings:
    dataset: Any
    text_column: str | None
    num_samples: int
    written_samples: int
    max_samples: int | None
    gradient_samples: int | None
    seq_len: int
    batch_size: int | None
    seed: int
    effort: Effort
    grows: bool = False  # whether samples are added past `num_samples` while rounding would overfit
    fills: bool = False  # whether a dataset that is too short is topped up with self-generated text

    def for_gradients(self, most: int, length: int, is_text: bool) -> int:
        """Returns how many samples go through the backward pass.

        `most` is the most samples that rounding may use, and `length` is the number of tokens in a sample.
        """
        if not is_text:
            # An embedding or scoring model has one output for each text, not for each token, so it needs all samples.
            return min(self.gradient_samples or self.num_samples, self.num_samples)
        floor, ceiling = (math.ceil(tokens / length) for tokens in self.effort.gradient_tokens)
        usual = max(floor, min(most // _SAMPLES_A_GRADIENT, ceiling), 2)
        return min(self.gradient_samples or usual, self.num_samples + self.written_samples)


@dataclass(frozen=True)
class RoundingSettings:
    method: str
    scales_channels: bool
    refines: bool
    imatrix: Path | None
    seed: int
    rounds_cache: bool


@dataclass(frozen=True)
class EvaluationSettings:
    dataset: Any
    text_column: str | None
    samples: int | None
    # How many samples of hf-mixq's built-in text to use if `samples` is None. None here means the usual number.
    own_samples: int | None
    steers_search: bool  # whether the search for the smallest checkpoint under `max_kl` also measures on this text


@dataclass(frozen=True)
class ServingSettings:
    context: int | None
    kv_cache: str | None


@dataclass(frozen=True)
class LoadingSettings:
    tokenizer: Any
    trust_remote_code: bool
    cache_dir: str | None


@dataclass(frozen=True)
class Settings:
    target: Target
    candidates: Candidates
    calibration: CalibrationSettings
    sensitivity: str  # a method, or a file of training statistics
    rounding: RoundingSettings
    evaluation: EvaluationSettings | None
    loading: LoadingSettings
    serving: ServingSettings
    effort: str
    given: Mapping[str, Any]  # the options that differ from their defaults
