"""Seeds random draws by sample, so that they don't depend on the batches or on the number of processes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

PROBES, GENERATION, SWAPPING, REASONING, EXCERPTS = range(5)
SWAPPED_SHARE = 0.15
_RANK_OFFSET = 500
_OPENING = 128


def uniforms(seed: int, purpose: int, sample: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, purpose, sample]).random(count, dtype=np.float32))


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    cumulative = probabilities.cumsum(-1)
    points = uniform.to(cumulative.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True)[:, 0].clamp_max(cumulative.shape[-1] - 1)


def logit_probes(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Returns the loss's gradients at the logits, for labels drawn from the model.

    With p for `probabilities`, the gradients' covariance is diag(p) − ppᵀ, which is the KL's curvature.
    """
    labels = draw(probabilities, uniform)[:, None]
    return probabilities.scatter(1, labels, probabilities.gather(1, labels) - 1)


def with_unseen_tokens(samples: Sequence[Tensor], ordinary: Tensor, seed: int) -> list[Tensor]:
    """Swaps some repeated tokens for tokens that no sample holds. Only `ordinary` ids are swapped in or out.

    Rounding is then not fitted to the text's vocabulary alone. Each sample keeps its first token.
    The opening of the first sample stays whole, so that a short text is seen as it is.
    """
    ids = torch.cat(list(samples))
    unseen = ordinary[~torch.isin(ordinary, ids)]
    if not len(unseen):
        return list(samples)
    places = torch.arange(len(ids))
    first_places = torch.full((int(ids.max()) + 1,), len(ids)).scatter_reduce(0, ids, places, "amin")
    spare = (places > first_places[ids]) & torch.isin(ids, ordinary)
    spare &= torch.cat([torch.arange(len(sample)) > 0 for sample in samples])
    spare &= places >= min(len(samples[0]), _OPENING)
    chance, pick = torch.cat(
        [uniforms(seed, SWAPPING, number, 2 * len(sample)).view(-1, 2) for number, sample in enumerate(samples)]
    ).T
    # Tokenizers number their tokens roughly from common to rare, so drawing with a chance of about 1 / id follows
    # Zipf's law.
    cumulative = (unseen.double() + _RANK_OFFSET).reciprocal().cumsum(0)
    drawn = unseen[torch.searchsorted(cumulative, pick.double() * cumulative[-1])]
    return list(torch.where(spare & (chance < SWAPPED_SHARE), drawn, ids).split([len(sample) for sample in samples]))
