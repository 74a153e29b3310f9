"""Sampling whose randomness belongs to the sample, so that batching and sharing out change nothing."""

import functools

import numpy as np
import torch
from torch import Tensor

PROBES, GENERATION, SWAPPING = 0, 1, 2
_SIGN_PATTERNS = 1 << 16


def uniforms(seed: int, purpose: int, sample: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, purpose, sample]).random(count, dtype=np.float32))


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    cumulative = probabilities.cumsum(-1)
    points = uniform.to(cumulative.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True)[:, 0].clamp_max(cumulative.shape[-1] - 1)


def logit_probes(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Random gradients at the logits whose covariance is diag(p) − ppᵀ, the curvature of the KL.

    A sampled label's gradient has that covariance too, but is tiny for most labels and huge for a rare one. These give
    every label a random sign at once, so an estimate from them needs far fewer tokens.
    """
    patterns = _sign_patterns(probabilities.shape[-1], probabilities.device)
    signed = patterns[(uniform * _SIGN_PATTERNS).long().to(patterns.device)].mul_(probabilities.sqrt())
    return signed.addcmul_(probabilities, signed.sum(-1, keepdim=True), value=-1)


@functools.lru_cache(maxsize=1)
def _sign_patterns(width: int, device: torch.device) -> Tensor:
    """Windows on one long sequence, since drawing a sign for every logit would take longer than the head does."""
    signs = np.random.default_rng(PROBES).choice(np.array([-1, 1], dtype=np.float32), _SIGN_PATTERNS + width)
    return torch.from_numpy(signs).to(device).unfold(0, width, 1)
