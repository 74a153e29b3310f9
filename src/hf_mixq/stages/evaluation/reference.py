"""What is kept of the float model to judge a quantized one: its last hidden states, its head and its answers."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from hf_mixq.hf.data.sample import digest, extras_of
from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.passes import Walk, at_precision, together
from hf_mixq.hf.model.runnable import in_fp32
from hf_mixq.hf.model.runner import ModelShell, Runner
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.model.variant import Variant
from hf_mixq.spec import Figures, MixqError
from hf_mixq.stages.evaluation.data import GREEDY_TOKENS, HeldOut
from hf_mixq.stages.evaluation.loops import find_loops
from hf_mixq.stages.evaluation.metrics import Comparison, compare_embeddings, compare_scores
from hf_mixq.stages.evaluation.tool_calls import ToolCalls
from hf_mixq.utils import cuda_precision, new_entry, open_entry, track
from hf_mixq.utils.cache_index import ModelCache

_BATCH_TOKENS = 1024


class Reference:
    @cuda_precision("ieee")
    def __init__(self, runner: Runner, text: HeldOut, cache: ModelCache | None = None) -> None:
        """`cache` keeps the float model's results for later runs."""
        self.runner = in_fp32(runner)
        # Each token that such a model writes would read all its weights.
        self.text = text = replace(text, prompts=()) if runner.fetches_weights else text
        self._cache = cache
        self._own = Variant(runner)  # the float model in its own type, in which it writes the long answers
        samples = text.samples
        size = max(_BATCH_TOKENS // len(samples[0]), 1)
        domains = text.domains or [""] * len(samples)
        alike = itertools.groupby(range(len(samples)), domains.__getitem__)
        groups = [group for _, places in alike for group in batch_indices(samples, places, size)]
        self._batches = stacked(samples, groups)
        self._domains = [domains[group[0]] for group in groups]
        self._call_batches = text.tool_calls.batches if text.tool_calls else []
        self._states_key = ("states", digest([*samples, *(batch[0] for batch in self._call_batches)]), groups)
        self._states: list[CachedTensor] = []
        self._answers = self._remembered(self._greedy_answers, "answers", text.prompts) if text.prompts else []
        self._loops: list[Tensor] = []

    def _recalled(self, *key: object) -> list[Tensor]:
        entry = self._cache and open_entry(self._cache.path("references", self.runner.dtype, *key))
        stored = entry.read("float") if entry else {}
        return [stored[number] for number in sorted(stored, key=int)]

    def _remember(self, tensors: list[Tensor], *key: object) -> list[Tensor]:
        if self._cache and tensors:
            with new_entry(self._cache.path("references", self.runner.dtype, *key)) as draft:
                draft.write("float", {str(number): tensor for number, tensor in enumerate(tensors)})
        return tensors

    def _remembered(self, work: Callable[[], list[Tensor]], *key: object) -> list[Tensor]:
        return self._recalled(*key) or self._remember(work(), *key)

    def float_walk(self) -> Walk[None]:
        """Runs the float model, if that is still to do. `figures` needs it."""
        if not self._states:
            self._states = [self.runner.store.put(state.clone()) for state in self._recalled(*self._states_key)]
        if not self._states:
            self._states = yield from at_precision(
                "ieee", Variant(self.runner).walk(self._batches + self._call_batches)
            )
            self._remember([state.get() for state in self._states], *self._states_key)

    def _greedy_answers(self) -> list[Tensor]:
        with self.runner.shell() as shell:
            return list(shell.generate(self.text.prompts, GREEDY_TOKENS, lambda _, logits: logits.argmax(-1)))

    def walk(self, candidate: Variant, with_calls: bool = True) -> Walk[list[CachedTensor]]:
        """Runs a candidate, and returns the states that `figures` takes."""
        # The candidate's greedy answer equals the float model's up to their first difference. So one forward pass over
        # the float model's answer finds that place, without generating.
        answered = [
            torch.cat([torch.tensor(prompt), answer[:-1]])[None]
            for prompt, answer in zip(self.text.prompts, self._answers, strict=True)
        ]
        return at_precision(
            "ieee", candidate.walk(answered + self._batches + (self._call_batches if with_calls else []))
        )

    def judge(self, candidate: Variant) -> Figures:
        _, states = together(self.runner, "Evaluating", self.float_walk(), self.walk(candidate))
        return self.figures(candidate, states)

    @cuda_precision("ieee")
    def figures(self, candidate: Variant, states: Sequence[CachedTensor]) -> Figures:
        text = self.text
        about = {"dataset": text.name, "model_written": text.model_written, "calibration_overlap": text.overlap}
        task = self.runner.structure.task
        if task != Task.TEXT:
            floats = self._outputs(Variant(self.runner), self._states)
            packed = self._outputs(candidate, states)
            require_finite(packed, "the model", "outputs on the held-out text")
            return about | (compare_embeddings if task == Task.EMBEDDING else compare_scores)(floats, packed)

        with candidate.shell() as shell:
            prefixes = []
            for state, answer in zip(states, self._answers, strict=False):
                chosen = shell.logits(state.get()[0, -GREEDY_TOKENS:]).argmax(-1).cpu()
                prefixes.append(int((chosen == answer).cumprod(0).sum()))
            has_float_ends = candidate.runner.model is self.runner.model and not candidate.ends
            with nullcontext(shell) if has_float_ends else self.runner.shell() as float_shell:
                first_call = len(self._answers) + len(self._batches)
                summary = self._compare(float_shell, shell, states[len(self._answers) : first_call])
                if text.tool_calls and states[first_call:]:
                    theirs = _choices(float_shell, self._states[len(self._batches) :], text.tool_calls)
                    ours = _choices(shell, states[first_call:], text.tool_calls)
                    summary["tool_calls"] = text.tool_calls.agreement(theirs, ours)
        return {
            **about,
            **summary,
            "samples_with_images": sum(extras_of(sample) is not None for sample in text.samples),
            "tokens_available": summary["tokens_compared"],
            "greedy_tokens": GREEDY_TOKENS,
            "greedy_identical_prefix": prefixes,
            "greedy_identical_answers": f"{prefixes.count(GREEDY_TOKENS)}/{len(prefixes)}",
        }

    def loops(self, candidate: Variant) -> Figures:
        """Counts the long answers that loop, in both models. Returns {} if either doesn't fit in memory unpacked."""
        text = self.text
        loops = find_loops(candidate, text, "Writing long answers")
        if loops and not self._loops:
            work = partial(find_loops, self._own, text, "Writing float answers")
            self._loops = self._remembered(work, "loops", text.questions, text.answer_tokens, text.stops)
        if not (loops and self._loops):
            return {}
        counts = {"reference": int(sum(self._loops)), "candidate": int(sum(loops))}
        return {"loops": {"answers": len(loops), "tokens": text.answer_tokens, **counts}}

    def _compare(self, float_shell: ModelShell, shell: ModelShell, states: Sequence[CachedTensor]) -> Figures:
        comparison = Comparison()
        batches = track(self._batches, "Comparing logits")
        for ids, domain, exact, actual in zip(batches, self._domains, self._states[: len(states)], states, strict=True):
            read = self.runner.predicting(ids)  # an image's tokens are not compared, and are not scored as next tokens
            next_ids = nn.functional.pad(ids[:, 1:], (0, 1), value=-1).flatten().where(read.roll(-1), -1)[read]
            positions = torch.arange(ids.shape[1]).repeat(len(ids))[read]
            exact_rows = exact.get().flatten(0, 1)[read]
            actual_rows = actual.get().flatten(0, 1)[read]
            for run in float_shell.slices(len(next_ids)):
                logits = float_shell.logits(exact_rows[run]), shell.logits(actual_rows[run])
                comparison.add(*logits, next_ids[run], positions[run], domain)
        summary = comparison.summary()
        if not math.isfinite(summary["mean_kl_divergence"]):
            raise MixqError("The logits on the held-out text are not finite. Run `hf-mixq check`, or use bfloat16.")
        return summary

    def _outputs(self, model: Variant, states: Sequence[CachedTensor]) -> Tensor:
        with model.shell() as shell:
            outputs = [shell.outputs(state.get(), ids) for state, ids in zip(states, self._batches, strict=True)]
        return torch.cat(outputs).cpu().double()


def _choices(shell: ModelShell, states: Sequence[CachedTensor], tool_calls: ToolCalls) -> list[Tensor]:
    """Returns a model's first choices at the places of each call."""
    choices = []
    for state, call in zip(states, tool_calls.calls, strict=True):
        rows = state.get()[0, -call.length :]
        choices.append(torch.cat([shell.logits(rows[run]).argmax(-1).cpu() for run in shell.slices(len(rows))]))
    return choices
