"""The card of a checkpoint that was written again in another format."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from hf_mixq.formats.common.format import Format
from hf_mixq.formats.common.checkpoint import REPORTS
from hf_mixq.publish.card_merge import CARD, END, edit_ours, merge_cards, with_tags
from hf_mixq.publish.card import render_card
from hf_mixq.publish.reports import KERNELS_FOR_4_AND_8_BITS, TESTED_VLLM
from hf_mixq.hf.sources.folders import LocalFolder
from hf_mixq.hf.sources.side_files import SideFiles
from hf_mixq.utils.io import read_json, read_text
from hf_mixq_spec.sizes import format_size

_COMMAND = re.compile(r"## Reproducing it\s+(`{3,})sh\n(.*?)\n\1\n.*" + re.escape(END), re.DOTALL)
_AUTO_CLASS = re.compile(r"^model = (AutoModel\w*)\.from_pretrained", re.MULTILINE)


def _resize(summary: dict[str, Any], nbytes: int, weights: int | None) -> None:
    growth, before = nbytes - summary["result_bytes"], 8 * summary["result_bytes"] / summary["whole_file_bpw"]
    summary["source_bytes"] = round(summary["source_bytes"] * min((weights or before) / before, 1))
    summary["whole_file_bpw"] = 8 * nbytes / (weights or before)
    summary |= {"result_bytes": nbytes, "ratio": summary["source_bytes"] / nbytes}
    if summary.get("serving"):
        summary["serving"]["total_bytes"] += growth
    if summary.get("uniform"):
        summary["uniform"]["added_bytes"] -= growth


def exported_card(
    source: Path,
    format: Format,
    runtimes: Sequence[str],
    widened: int,
    nbytes: int,
    splits: Sequence[int],
    weights: int | None = None,
    context: int | None = None,
) -> dict[str, bytes]:
    """The file, if `source` has one. Another tool's card only gains the format's tags.

    `splits` are the tensor-parallel sizes that fit. `weights` is how many the export holds, if it leaves some out, and
    `context` how many tokens its runtime computes rightly, if not all.
    """
    if not (source / CARD).is_file():
        return {}
    old = read_text(source / CARD)
    command, has_reports = _COMMAND.search(old), all((source / name).is_file() for name in REPORTS)
    if not (command and has_reports):
        return {CARD: with_tags(old, format.tags).encode()}
    summary = {"task": "text", **read_json(source / REPORTS[-1])["summary"]}
    needs = summary["requirements"]
    unknown = {
        "vllm_version": TESTED_VLLM,
        "vllm_kernels": ["Marlin, Machete or Humming"],
    }
    own = {"runtimes": list(runtimes), "tensor_parallel_sizes": list(splits), "rehearsed_in": []}
    own |= {"exact_context": context} if context else {}
    summary["requirements"] = {**needs, **({} if needs.get("vllm_version") else unknown), **own}
    if format.name == "gptq":
        summary["requirements"]["vllm_kernels"] = [KERNELS_FOR_4_AND_8_BITS]
    _resize(summary, nbytes, weights)
    card = render_card(
        summary,
        read_json(source / REPORTS[1]),
        format=format,
        base_card=old,
        licences=[name for name in SideFiles(LocalFolder(source), "", {}).legal() if f"]({quote(name)})" in old],
        has_modules=(source / "modules.json").exists(),
        command=f"{command[2]}\nhf-mixq export quantized --format {format.name} -o {format.name}",
        auto_class=found[1] if (found := _AUTO_CLASS.search(old)) else "AutoModelForCausalLM",
        has_chat_template="apply_chat_template" in old,
        remote_code="trust_remote_code=True" in old,
    )
    note = (
        f"> **Exported to {format.name}**, {format_size(nbytes)}, with the same values; {widened} layers were widened "
        "for that. The quality below holds. The quantized layers' bits per weight and the reports are "
        "those before the export.\n\n## Size"
    )
    return {CARD: merge_cards(edit_ours(card, lambda ours: ours.replace("## Size", note, 1)), old).encode()}
