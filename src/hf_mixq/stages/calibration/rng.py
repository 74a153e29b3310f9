"""Seeds random draws by sample, so that they don't depend on the batches or on the number of processes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hf_mixq.hf.data.sample import extras_of, with_extras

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
    _, first_places = np.unique(ids, return_index=True)
    is_spare = torch.isin(ids, ordinary)
    is_spare[first_places] = False
    # Tokenizers number their tokens roughly from common to rare, so drawing with a chance of about 1 / id follows
    # Zipf's law.
    cumulative = (unseen.double() + _RANK_OFFSET).reciprocal().cumsum(0)
    swapped = []
    for number, (sample, may_swap) in enumerate(zip(samples, is_spare.split(list(map(len, samples))), strict=True)):
        may_swap[: 1 if number else _OPENING] = False
        chance, pick = uniforms(seed, SWAPPING, number, 2 * len(sample)).view(-1, 2).T
        drawn = unseen[torch.searchsorted(cumulative, pick.double() * cumulative[-1])]
        swapped.append(with_extras(drawn.where(may_swap & (chance < SWAPPED_SHARE), sample), extras_of(sample)))
    return swapped
