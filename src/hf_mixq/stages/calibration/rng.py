"""Sampling whose randomness belongs to the sample, so that batching and sharing out change nothing."""

import numpy as np
import torch
from torch import Tensor

PROBES, GENERATION, SWAPPING = 0, 1, 2


def uniforms(seed: int, purpose: int, sample: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, purpose, sample]).random(count, dtype=np.float32))


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    cumulative = probabilities.cumsum(-1)
    points = uniform.to(cumulative.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True)[:, 0].clamp_max(cumulative.shape[-1] - 1)


def logit_probes(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """The loss's gradients for labels drawn from the model. Their covariance, diag(p) − ppᵀ, is the KL's curvature."""
    labels = draw(probabilities, uniform)[:, None]
    return probabilities.scatter(1, labels, probabilities.gather(1, labels) - 1)
