"""What is kept of the float model to judge a quantized one: its last hidden states, its head and its answers."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.data.sample import extras_of
from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.model.verify import in_fp32
from hf_mixq.stages.evaluation.data import GREEDY_TOKENS, HeldOut
from hf_mixq.stages.evaluation.metrics import Comparison, compare_embeddings, compare_scores
from hf_mixq.utils import cuda_precision
from hf_mixq_spec import MixqError

_BATCH_TOKENS = 1024


class Reference:
    @cuda_precision("ieee")
    def __init__(self, runner: Runner, text: HeldOut) -> None:
        """The runner's blocks may change afterwards, but not its embedding or head."""
        runner = in_fp32(runner)
        self.runner, self.text = runner, text
        size = max(_BATCH_TOKENS // len(text.samples[0]), 1)
        domains = text.domains or [""] * len(text.samples)
        alike = itertools.groupby(range(len(domains)), domains.__getitem__)
        groups = [group for _, places in alike for group in batch_indices(text.samples, places, size)]
        self._batches, self._domains = stacked(text.samples, groups), [domains[group[0]] for group in groups]
        with runner.shell() as shell:
            self._answers = torch.empty(0, GREEDY_TOKENS, dtype=torch.long)
            if text.prompts:
                self._answers = shell.generate(text.prompts, GREEDY_TOKENS, lambda _, logits: logits.argmax(-1))
            stream = shell.enter(self._batches)
        runner.run_blocks(stream, "Running float model")
        self._hidden = stream.hidden

    @cuda_precision("ieee")
    def judge(
        self,
        candidate: Runner,
        embeddings: Mapping[str, nn.Module] | None = None,
        opener: Callable[[int], nn.Module] | None = None,
    ) -> dict[str, Any]:
        """The quality of `candidate`, with other `embeddings` and other blocks in its place if they are given."""
        # Until its first difference, a model's greedy answer is the reference's, so one pass finds that place.
        answered = [
            torch.cat([torch.tensor(prompt), answer[:-1]])[None]
            for prompt, answer in zip(self.text.prompts, self._answers, strict=True)
        ]
        with candidate.shell(embeddings) as shell:
            stream = shell.enter(self._batches + answered)
        candidate.run_blocks(stream, "Evaluating", opener)

        about: dict[str, Any] = {"dataset": self.text.name, "model_written": self.text.model_written}
        about |= {"calibration_overlap": self.text.overlap}
        if (task := self.runner.structure.task) != Task.TEXT:
            floats, packed = (
                self._outputs(self.runner, None, self._hidden),
                self._outputs(candidate, embeddings, stream.hidden),
            )
            require_finite(packed, "the model", "outputs on the held-out text")
            return about | (compare_embeddings if task == Task.EMBEDDING else compare_scores)(floats, packed)

        comparison = Comparison()
        with ExitStack() as shells:
            theirs = shells.enter_context(candidate.shell(embeddings))
            ours = shells.enter_context(self.runner.shell()) if embeddings or candidate is not self.runner else theirs
            for ids, domain, exact, actual in zip(
                self._batches, self._domains, self._hidden, stream.hidden, strict=False
            ):
                next_ids = torch.cat([ids[:, 1:], torch.full_like(ids[:, :1], -1)], 1).flatten()
                first, second = exact.get().flatten(0, 1), actual.get().flatten(0, 1)
                if extras_of(ids):
                    read = self.runner.predicting(ids)
                    first, second, next_ids = first[read], second[read], next_ids[read].where(read.roll(-1)[read], -1)
                for run in ours.slices(len(next_ids)):
                    comparison.add(ours.logits(first[run]), theirs.logits(second[run]), next_ids[run], domain)
            prefixes = [
                _common_prefix(theirs.logits(held.get()[0, -GREEDY_TOKENS:]).argmax(-1).cpu(), answer)
                for held, answer in zip(stream.hidden[len(self._batches) :], self._answers, strict=True)
            ]
        summary = comparison.summary()
        if not torch.tensor(summary["mean_kl_divergence"]).isfinite():
            raise MixqError("The logits on the held-out text are not finite. Run `hf-mixq check`, or use bfloat16.")
        return {
            **about,
            **summary,
            "samples_with_images": sum(extras_of(sample) is not None for sample in self.text.samples),
            "greedy_tokens": GREEDY_TOKENS,
            "greedy_identical_prefix": prefixes,
            "greedy_identical_answers": f"{prefixes.count(GREEDY_TOKENS)}/{len(prefixes)}",
        }

    def _outputs(
        self, runner: Runner, embeddings: Mapping[str, nn.Module] | None, hidden: list[CachedTensor]
    ) -> Tensor:
        with runner.shell(embeddings) as shell:
            found = [shell.outputs(held.get(), ids) for held, ids in zip(hidden, self._batches, strict=True)]
        return torch.cat(found).cpu().double()


def _common_prefix(first: Tensor, second: Tensor) -> int:
    return int((first == second).long().cumprod(0).sum())
