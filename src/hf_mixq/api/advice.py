"""Advises the user, before any rounding, on how the same bytes could be used better."""

import math
from dataclasses import replace

from hf_mixq.api.problem import ram_advice
from hf_mixq.formats import FORMATS
from hf_mixq.formats.common.format import Format, Prepared
from hf_mixq.formats.common.runtimes import OWN_MODULES
from hf_mixq.quant import FLOAT, WORD, Integer, Scheme
from hf_mixq.spec import OWN, Settings, format_size, note
from hf_mixq.spec.names import RUNTIMES
from hf_mixq.stages.allocation.plans import Budget, Plan, Problem
from hf_mixq.stages.allocation.units import BLOCKS_ONLY, Rules, Unit
from hf_mixq.utils.distributed import is_main_process

_HARMLESS = Integer(8, WORD)
# Above this many bits per weight, we don't suggest packing the embedding or the head: the blocks then lose no more
# quality than either of those would at 8 bits.
_MOST_BPW = 7
# The share of the file that packing must free before we suggest another flag, or another runtime.
_WORTH_A_FLAG = 0.01
_WORTH_A_RUNTIME = 0.1
_FEW_BPW = 2.5
_FEW_FOR_EXPERTS = 4  # experts run well from RAM, so that is suggested sooner than for a dense model


def advise(advice: str | None) -> None:
    if advice and is_main_process():
        note(advice)


def packing_advice(problem: Problem, budget: Budget | None) -> str | None:
    """Suggests packing an embedding or a head that would stay float.

    Packing them at 8 bits frees some bytes. The suggested file size is smaller by half of those bytes, which leaves the
    other half for the blocks.
    """
    if budget is None or 8 * budget.nbytes > _MOST_BPW * problem.weights:
        return None
    if budget.nbytes > problem.byte_range[1]:  # the blocks have no use for more bits
        return None
    size = problem.fixed_bytes + budget.nbytes
    rules = problem.rules
    names = {"embedding": "embedding and tied head" if problem.tied else "embedding", "lm_head": "head"}
    floats = [unit for unit in problem.units if unit.layers[0].role in names and unit.float_reason and not unit.pinned]

    def sentence(units: list[Unit], rules: Rules, least: float, flags: str) -> str | None:
        fitting = [unit for unit in units if not unit.objection(_HARMLESS, rules)]
        as_float = sum(unit.stored_bytes(FLOAT) for unit in fitting)
        freed = as_float - sum(unit.stored_bytes(_HARMLESS) for unit in fitting)
        if freed < least * size:
            return None
        which = " and the ".join(names[unit.layers[0].role] for unit in fitting)
        smaller = format_size(size - freed // 2).replace(" ", "")
        return (
            f"{format_size(problem.fixed_bytes)} of this {format_size(size)} file will be float, "
            f"{format_size(as_float)} of it in the {which}. With `{flags}--size {smaller}` in place of this budget, "
            "that is packed too, for a smaller file with more bits for the blocks."
        )

    # Under a budget in bytes, `unbudgeted` is empty: that budget already covers the embedding and the head, unless the
    # format can't pack them.
    unbudgeted = [unit for unit in floats if unit.float_reason == BLOCKS_ONLY]
    advice = sentence(unbudgeted, rules, _WORTH_A_FLAG, "")
    if advice or rules.runtime.packs_embedding:
        return advice
    advice = sentence(floats, replace(rules, runtime=OWN_MODULES), _WORTH_A_RUNTIME, f"--runtime {OWN} ")
    runtimes = (FORMATS[formats[0]].target(name) for name, formats in RUNTIMES.items() if name != OWN)
    others = " and ".join(f"`--runtime {runtime.name}`" for runtime in runtimes if runtime.packs_embedding)
    return advice and f"{advice} It then loads only with hf-mixq; {others} pack it too."


def padding_advice(plan: Plan) -> str | None:
    if plan.padded_expert_width is None:
        return None
    return (
        f"At {plan.bpw:.2f} bits per weight, the experts are padded with dead neurons to a width of "
        f"{plan.padded_expert_width}, so that they can take smaller types. A LoRA of the experts won't fit."
    )


def memory_advice(prepared: Prepared, settings: Settings, bpw: float) -> str | None:
    """Says so if a budget of memory leaves very few bits, and names `--ram` where that would help."""
    target = settings.target
    if not (target.vram or target.ram):
        return None
    has_experts = any(layer.expert for layer in prepared.structure.layers)
    sentences = []
    if bpw < _FEW_BPW:
        sentences.append(
            f"Only {math.floor(100 * bpw) / 100:.2f} bits per weight fit. Under {_FEW_BPW}, a model loses much of its "
            "quality, and a smaller model is often better. A shorter --context leaves more for the weights."
        )
    if not target.ram and bpw < (_FEW_FOR_EXPERTS if has_experts else _FEW_BPW):
        sentences.append(ram_advice(prepared, settings) or "")
    return " ".join(sentences).strip() or None


def _holds(format: type[Format], released: Scheme) -> bool:
    widths = format.runtimes[0].weight_only_widths
    return any(width.grouped(released.group_size, released.sym).holds(released) for width in widths)


def release_advice(problem: Problem) -> str | None:
    """Says so if layers that came in 4 bits must be rounded again, since no type of this file holds their values."""
    releases = [unit.layers[0].release for unit in problem.budgeted if not unit.exact]
    four_bit = [release for release in releases if release and release.bits == 4]
    if not four_bit or problem.rules.bits:
        return None
    scheme = four_bit[0].scheme
    others = [
        name
        for name, format in FORMATS.items()
        if scheme and problem.rules.runtime not in format.runtimes and _holds(format, scheme)
    ]
    way_out = f"--format {' or '.join(others)} may keep them. " if others else ""
    return (
        "Some layers were released in 4 bits, in a form that no type of this file holds, so they are rounded again, "
        f"to at most 4 bits. {way_out}To lose less here at a larger size, name wider types with --bits."
    )
