"""The frozen settings that each stage reads, and what each effort stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_mixq.spec.names import SchemeName, Width

_REFINED_BELOW = 4  # bits per weight; above, refinement takes a quarter of the time and buys nothing
DEFAULT_BPW = 4.5
COARSE_INPUTS = frozenset({"NVFP4", "MXFP4", "W8A8"})  # in their rounded inputs, an outlier harms its neighbours


_SAMPLES_A_GRADIENT = 8  # calibration samples for each that goes through the backward pass


@dataclass(frozen=True)
class Effort:
    rounding: str = "gptq"
    samples: int = 128  # to start with
    overfit: float = 0.1  # samples are added until GPTQ's error is at most this share above that with unlimited text
    tokens_a_column: int = 16  # the limit on that growth, in tokens for each column of the widest layer
    written_share: int = 0  # self-generated samples to add, for each sample
    dataset_weight: int = 1  # of a dataset's sample, beside a self-generated one
    gradient_tokens: tuple[int, int] = (4096, 16_384)  # the fewest and the most that go through the backward pass
    scales_channels: bool = False
    held_out_samples: int | None = None  # of the package's own text; None for the usual number
    samples_a_refining: int = 0  # calibration samples for each sample that refinement trains on; 0 for no refinement

    def gradient_samples(self, samples: int, length: int) -> int:
        least, most = (-(-tokens // length) for tokens in self.gradient_tokens)
        return max(least, min(samples // _SAMPLES_A_GRADIENT, most), 2)

    def refining_samples(self, samples: int, bpw: float) -> int:
        if self.samples_a_refining and bpw < _REFINED_BELOW:
            return max(samples // self.samples_a_refining, 1)
        return 0


EFFORTS = {
    "fast": Effort("imatrix", samples=32, tokens_a_column=0, gradient_tokens=(2048, 16_384), held_out_samples=16),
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
    """Exactly one field is set, except that a preset may also be given the size or bit rate that it stands for."""

    bpw: float | None = None
    size: int | None = None
    max_kl: float | None = None
    plan: str | None = None
    preset: str | None = None
    vram: int | None = None

    @property
    def counts_bytes(self) -> bool:
        """Whether everything in the file competes for a number of bytes that the user gave."""
        return bool((self.size or self.vram) and not self.preset)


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
    is_uniform: bool = False  # then each layer takes the smallest scheme of the one width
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
        """Returns how many samples go through the backward pass, given the `most` that rounding may get."""
        first = self.num_samples + (self.written_samples if is_text else 0)
        # An embedding or scoring model has one output for each text, not for each token, so it needs all samples.
        return min(self.gradient_samples or (self.effort.gradient_samples(most, length) if is_text else first), first)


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
    own_samples: int | None  # of the package's own text, unless `samples` is given; None for the usual number
    steers_search: bool  # for `max_kl`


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
