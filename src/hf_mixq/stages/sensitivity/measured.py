"""Measures the KL that a change causes, where a prediction won't do."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from hf_mixq.hf.data.sample import extras_of
from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.passes import Walk, each_block
from hf_mixq.hf.model.runnable import in_fp32
from hf_mixq.hf.model.runner import Runner
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.scheme import Scheme
from hf_mixq.stages.calibration.statistics import Measurement, Needs
from hf_mixq.utils import track

_SAMPLES = 4
_LENGTH = 256
# The weight of text in other languages in the embedding's measured KL. Rounding the embedding can cost ten times as
# much KL on such text. But the blocks cost more there too, and their predicted costs leave that out.
_OTHER_LANGUAGES_SHARE = 0.1


def probe_samples(samples: Sequence[Tensor], length: int = _LENGTH) -> list[Tensor]:
    """Returns the starts of a few samples from all over the calibration text."""
    samples = samples[:: max(len(samples) // _SAMPLES, 1)][:_SAMPLES]
    return [sample if extras_of(sample) else sample[:length] for sample in samples]


def as_batches(samples: Sequence[Tensor]) -> list[Tensor]:
    return stacked(samples, batch_indices(samples, range(len(samples)), _SAMPLES))


def embedding_divergence(runner: Runner, measurement: Measurement, scheme: Scheme, needs: Needs) -> Walk[float]:
    """Measures the KL with only the embedding rounded, on text with rare tokens and other languages.

    A prediction from gradients won't do: a few tokens, such as attention sinks, have most of the embedding's gradient,
    and the model responds to their errors far from linearly.
    """
    runner = in_fp32(runner)
    length = _LENGTH if needs is Needs.HESSIANS else _LENGTH // 2  # a run without GPTQ is meant to be quick
    usual = as_batches(probe_samples(measurement.swapped, length))
    batches = [*usual, *as_batches([sample[:length] for sample in measurement.other_languages])]

    def rounded(_: object, __: object, output: Tensor) -> Tensor:
        """Rounding the rows that are looked up is as good as rounding the table."""
        importance = output.new_ones(output.shape[-1]) if needs is not Needs.NOTHING else None
        return round_to_nearest(output.flatten(0, -2), scheme, importance).dequantize().view_as(output)

    with runner.shell() as shell:
        plain = shell.enter(batches)
        with shell.model.get_submodule(runner.structure.embedding).register_forward_hook(rounded):
            changed = shell.enter(batches)

    def step(index: int) -> None:
        block = runner.open(index)
        plain.advance(block, index)
        changed.advance(block, index)

    yield from each_block(runner, step)
    (on_usual_text,) = divergences(runner, batches, range(len(usual)), plain, [changed])
    (on_other_languages,) = divergences(runner, batches, range(len(usual), len(batches)), plain, [changed])
    return on_usual_text + _OTHER_LANGUAGES_SHARE * (on_other_languages - on_usual_text)


def divergences(
    runner: Runner, batches: Sequence[Tensor], chosen: range, plain: HiddenStates, changed: Collection[HiddenStates]
) -> list[float]:
    """Returns each changed stream's mean KL from the plain one, over the `chosen` batches, after the last block."""

    def log_probs(stream: HiddenStates, batch: int, span: slice) -> Tensor:
        return shell.logits(stream.hidden[batch].get().flatten(0, 1)[span]).log_softmax(-1)

    counted = {batch: runner.predicting(batches[batch]).to(runner.device) for batch in chosen}
    tokens = sum(map(Tensor.sum, counted.values()))
    totals = torch.zeros(len(changed), device=runner.device)
    with runner.shell() as shell:
        for batch in track(chosen, "Comparing each layer"):
            for span in shell.slices(len(counted[batch])):
                reference = log_probs(plain, batch, span)
                probabilities = reference.exp() * counted[batch][span, None]
                for total, stream in zip(totals, changed, strict=True):
                    total += torch.sum(probabilities * (reference - log_probs(stream, batch, span))) / tokens
    return totals.clamp_min(0).tolist()
