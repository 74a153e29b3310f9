"""What each value of `effort` stands for."""

from dataclasses import dataclass

from hf_mixq_spec.errors import MixqError, suggest

_REFINED_BELOW = 4  # bits per weight; above, refinement takes a quarter of the time and buys nothing


@dataclass(frozen=True)
class Effort:
    rounding: str = "feedback"
    samples: int = 128
    written_share: int = 0  # self-generated samples to add for each of those
    gradient_tokens: int = 4096  # the fewest that go through the backward pass
    samples_a_gradient: int = 4
    scales_channels: bool = False
    held_out_samples: int | None = None  # of the package's own text; None for all
    samples_a_refining: int = 0  # one more is written to refine on for each so many; 0 for no refinement

    def gradient_samples(self, samples: int, length: int) -> int:
        return max(-(-self.gradient_tokens // length), samples // self.samples_a_gradient, 2)

    def refining_samples(self, samples: int, bpw: float) -> int:
        return max(samples // self.samples_a_refining, 1) if self.samples_a_refining and bpw < _REFINED_BELOW else 0


EFFORTS = {
    "fast": Effort("imatrix", samples=32, gradient_tokens=2048, samples_a_gradient=8, held_out_samples=16),
    "default": Effort(),
    "best": Effort(written_share=5, samples_a_gradient=6, scales_channels=True, samples_a_refining=3),
}


def get_effort(name: str) -> Effort:
    if name not in EFFORTS:
        raise MixqError(f"effort={name!r} is not one of {', '.join(EFFORTS)}.{suggest(name, EFFORTS)}")
    return EFFORTS[name]
