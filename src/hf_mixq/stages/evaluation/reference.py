"""What is kept of the float model to judge a quantized one: its last hidden states, its head and its answers."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_mixq.hf.data.sample import digest, extras_of
from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.runnable import in_fp32
from hf_mixq.hf.model.runner import ModelShell, Runner
from hf_mixq.hf.model.tasks import Task
from hf_mixq.spec import Figures, MixqError
from hf_mixq.stages.evaluation.data import GREEDY_TOKENS, HeldOut
from hf_mixq.stages.evaluation.loops import count_loops
from hf_mixq.stages.evaluation.metrics import Comparison, compare_embeddings, compare_scores
from hf_mixq.utils import cuda_precision, new_entry, open_entry, track
from hf_mixq.utils.cache_index import ModelCache

_BATCH_TOKENS = 1024
Modules = Mapping[str, nn.Module]
Opener = Callable[[int], nn.Module]


class _Batch(NamedTuple):
    ids: Tensor
    domain: str
    hidden: CachedTensor  # the float model's last hidden states


class Reference:
    @cuda_precision("ieee")
    def __init__(self, runner: Runner, text: HeldOut, cache: ModelCache | None = None) -> None:
        """`cache` keeps the float model's results for later runs."""
        self.runner = in_fp32(runner)
        self.text = text
        self._cache = cache
        self._own = runner
        self._batches = self._float_batches()
        self._float_loops: dict[str, Tensor] = {}
        self._answers = self._remembered(self._greedy_answers, text.prompts)["answers"]

    def _remembered(self, work: Callable[[], dict[str, Tensor]], *key: object) -> dict[str, Tensor]:
        if self._cache is None:
            return work()
        folder = self._cache.path("references", self.runner.dtype, *key)
        if entry := open_entry(folder):
            return entry.read("float")
        tensors = work()
        if tensors:
            with new_entry(folder) as draft:
                draft.write("float", tensors)
        return tensors

    def _greedy_answers(self) -> dict[str, Tensor]:
        if not self.text.prompts:
            return {"answers": torch.empty(0, GREEDY_TOKENS, dtype=torch.long)}
        with self.runner.shell() as shell:
            return {"answers": shell.generate(self.text.prompts, GREEDY_TOKENS, lambda _, logits: logits.argmax(-1))}

    def _float_batches(self) -> list[_Batch]:
        samples = self.text.samples
        size = max(_BATCH_TOKENS // len(samples[0]), 1)
        domains = self.text.domains or [""] * len(samples)
        alike = itertools.groupby(range(len(domains)), domains.__getitem__)
        groups = [group for _, places in alike for group in batch_indices(samples, places, size)]
        batches = stacked(samples, groups)

        def run() -> dict[str, Tensor]:
            states = _last_states(self.runner, None, None, "Running float model", batches)
            return {str(number): state.get() for number, state in enumerate(states)}

        hidden = self._remembered(run, digest(samples), groups)
        return [
            _Batch(ids, domains[group[0]], self.runner.store.put(hidden[str(number)].clone()))
            for number, (ids, group) in enumerate(zip(batches, groups, strict=True))
        ]

    @cuda_precision("ieee")
    def judge(
        self,
        candidate: Runner,
        embeddings: Modules | None = None,
        opener: Opener | None = None,
        title: str = "Evaluating",
    ) -> Figures:
        """Measures `candidate`. If given, `embeddings` and the blocks that `opener` returns replace its own."""
        # The candidate's greedy answer equals the float model's up to their first difference. So one forward pass over
        # the float model's answer finds that place, without generating.
        answered = [
            torch.cat([torch.tensor(prompt), answer[:-1]])[None]
            for prompt, answer in zip(self.text.prompts, self._answers, strict=True)
        ]
        hidden = _last_states(
            candidate, embeddings, opener, title, [*answered, *(batch.ids for batch in self._batches)]
        )
        about: Figures = {"dataset": self.text.name, "model_written": self.text.model_written}
        about |= {"calibration_overlap": self.text.overlap}
        task = self.runner.structure.task
        if task != Task.TEXT:
            floats = self._outputs(self.runner, None, [batch.hidden for batch in self._batches])
            packed = self._outputs(candidate, embeddings, hidden)
            require_finite(packed, "the model", "outputs on the held-out text")
            return about | (compare_embeddings if task == Task.EMBEDDING else compare_scores)(floats, packed)

        with candidate.shell(embeddings) as shell:
            shell.unpack_head()
            prefixes = [
                _common_prefix(shell.logits(state.get()[0, -GREEDY_TOKENS:]).argmax(-1).cpu(), answer)
                for state, answer in zip(hidden, self._answers, strict=False)
            ]
        summary = self._compare(candidate, embeddings, hidden[len(answered) :])
        return {
            **about,
            **summary,
            "samples_with_images": sum(extras_of(sample) is not None for sample in self.text.samples),
            "tokens_available": summary["tokens_compared"],
            "greedy_tokens": GREEDY_TOKENS,
            "greedy_identical_prefix": prefixes,
            "greedy_identical_answers": f"{prefixes.count(GREEDY_TOKENS)}/{len(prefixes)}",
        }

    def loops(self, candidate: Runner, embeddings: Modules | None = None, opener: Opener | None = None) -> Figures:
        """Counts the long answers that loop, in both models. Returns {} if either doesn't fit in memory unpacked."""
        text = self.text

        def of_floats() -> dict[str, Tensor]:
            count = count_loops(self._own, text, "Writing float answers")
            return {} if count is None else {"count": torch.tensor(count)}

        key = text.questions, text.answer_tokens, text.stops
        candidate_loops = count_loops(candidate, text, "Writing long answers", embeddings, opener)
        if candidate_loops is None:
            return {}
        self._float_loops = self._float_loops or self._remembered(of_floats, *key)
        if not self._float_loops:
            return {}
        counts = {"reference": int(self._float_loops["count"]), "candidate": candidate_loops}
        return {"loops": {"answers": len(text.questions), "tokens": text.answer_tokens, **counts}}

    def _compare(self, candidate: Runner, embeddings: Modules | None, hidden: Sequence[CachedTensor]) -> dict[str, Any]:
        comparison = Comparison()
        with ExitStack() as shells:
            shell: ModelShell = shells.enter_context(candidate.shell(embeddings))
            shell.unpack_head()
            float_shell = shell
            if embeddings or candidate is not self.runner:
                float_shell = shells.enter_context(self.runner.shell())
            for (ids, domain, exact), actual in zip(track(self._batches, "Comparing logits"), hidden, strict=True):
                next_ids = torch.cat([ids[:, 1:], torch.full_like(ids[:, :1], -1)], 1).flatten()
                exact_rows = exact.get().flatten(0, 1)
                actual_rows = actual.get().flatten(0, 1)
                positions = torch.arange(ids.shape[1]).repeat(len(ids))
                if extras_of(ids):  # an image's tokens are not compared, and are not scored as next tokens
                    read = self.runner.predicting(ids)
                    exact_rows = exact_rows[read]
                    actual_rows = actual_rows[read]
                    positions = positions[read]
                    next_ids = next_ids[read].where(read.roll(-1)[read], -1)
                for run in float_shell.slices(len(next_ids)):
                    logits = float_shell.logits(exact_rows[run]), shell.logits(actual_rows[run])
                    comparison.add(*logits, next_ids[run], positions[run], domain)
        summary = comparison.summary()
        if not torch.tensor(summary["mean_kl_divergence"]).isfinite():
            raise MixqError("The logits on the held-out text are not finite. Run `hf-mixq check`, or use bfloat16.")
        return summary

    def _outputs(self, runner: Runner, embeddings: Modules | None, hidden: list[CachedTensor]) -> Tensor:
        with runner.shell(embeddings) as shell:
            outputs = [
                shell.outputs(state.get(), batch.ids) for state, batch in zip(hidden, self._batches, strict=True)
            ]
        return torch.cat(outputs).cpu().double()


def _last_states(
    runner: Runner, embeddings: Modules | None, opener: Opener | None, title: str, batches: Sequence[Tensor]
) -> list[CachedTensor]:
    with runner.shell(embeddings) as shell:
        stream = shell.enter(batches)
    runner.run_blocks(stream, title, opener)
    return stream.hidden


def _common_prefix(first: Tensor, second: Tensor) -> int:
    return int((first == second).long().cumprod(0).sum())
