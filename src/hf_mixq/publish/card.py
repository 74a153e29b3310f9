"""The model card. hf-mixq owns the part between its two marks; whatever stands outside them is the user's."""

import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import yaml
from huggingface_hub import ModelCard, ModelCardData

from hf_mixq.formats.common.format import Format
from hf_mixq.formats.gguf.format import GgufFormat
from hf_mixq.publish.card_merge import BEGIN, END, facts, join_card, mark, split_card
from hf_mixq.publish.markdown import as_text, table
from hf_mixq.publish.quality import output_rows, text_rows
from hf_mixq.publish.task_scores import with_scores
from hf_mixq_spec.sizes import format_size

PICTURE = "bits.png"
_LONGEST_PROMPT = 4000
_INHERITED = ("license", "license_name", "license_link", "language")
_PIPELINES = {
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForImageTextToText": "image-text-to-text",
    "AutoModel": "feature-extraction",
    "AutoModelForSequenceClassification": "text-classification",
}


def render_card(
    summary: Mapping[str, Any],
    coverage: Mapping[str, Any],
    *,
    format: Format,
    base_card: str,
    licences: Sequence[str],
    has_modules: bool,
    command: str,
    auto_class: str,
    has_chat_template: bool,
    remote_code: bool,
) -> str:
    base = split_card(base_card, yaml.BaseLoader)[0]
    needs, gguf = summary["requirements"], isinstance(format, GgufFormat) and format.fields["weights_file"]
    tags = ["hf-mixq", "mixed-precision", "quantized"]
    tags += [*format.tags] + ["vllm"] * ("vllm" in needs["runtimes"])
    is_sentence_transformer = summary["task"] == "embedding" and has_modules
    is_own_kind = summary["task"] != "text" and base.get("pipeline_tag") in ("sentence-similarity", "text-ranking")
    data = ModelCardData(
        **inherited_metadata(base_card),
        **_lineage(summary),
        library_name=_library(format, needs["runtimes"], is_sentence_transformer),
        pipeline_tag=(is_own_kind and base["pipeline_tag"]) or _PIPELINES[auto_class],
        tags=tags,
    )
    metadata = data.to_dict()
    card = ModelCard.from_template(
        ModelCardData(),  # the metadata is added below, since ModelCard would end it at a `---` inside a value
        template_str=(files("hf_mixq.publish") / "card.md.jinja").read_text("utf-8"),
        begin=BEGIN,
        end=END,
        marks=" ".join(map(mark, facts(metadata))),
        picture=PICTURE,
        text=as_text,
        size=format_size,
        summary=summary,
        quality=summary["quality"],
        output_rows=output_rows(summary["quality"] or {}),
        is_sentence_transformer=is_sentence_transformer,
        needs=needs,
        format=format,
        gguf=gguf,
        coverage=coverage,
        linked=_linked,
        licences=licences,
        command=command.replace("<!--", "<!''--"),  # the same to a shell, but no longer able to pose as a mark
        fenced=_fenced,
        prompt_format=(summary.get("prompt_format") or "")[:_LONGEST_PROMPT].replace("<!-- hf-mixq", "<!--hf-mixq"),
        quality_table=summary["quality"] and summary["task"] == "text" and _quality_table(summary),
        auto_class=auto_class,
        has_chat_template=has_chat_template,
        trust=", trust_remote_code=True" if remote_code else "",
    )
    return with_scores(join_card(metadata, re.sub(r"\n{3,}", "\n\n", card.text)), summary)


def inherited_metadata(base_card: str) -> dict[str, Any]:
    base = split_card(base_card, yaml.BaseLoader)[0]  # all as strings: Norwegian is `no`
    return {key: base[key] for key in _INHERITED if _is_plain(base.get(key))}


def _is_on_hub(name: str) -> bool:
    """A local model goes by the last part of its path."""
    return "/" in name


def _linked(name: str) -> str:
    return f"[{as_text(name)}](https://huggingface.co/{quote(name)})" if _is_on_hub(name) else as_text(name)


def _lineage(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The nearest source that the Hub knows. With a local adapter, the model is no longer its base's."""
    sources = {"quantized": summary["base_model"], "finetune": (summary.get("merged_into") or {}).get("name", "")}
    known = ({"base_model": name, "base_model_relation": kind} for kind, name in sources.items() if _is_on_hub(name))
    return next(known, {})


def _library(format: Format, runtimes: Sequence[str], is_sentence_transformer: bool) -> str:
    """The Hub shows every visitor this library's plain way to load a model, so that way must give the right one."""
    if format.library:
        return format.library
    if "transformers" in runtimes and not (format.loader_config and format.fields.get("dynamic")):
        return "sentence-transformers" if is_sentence_transformer else "transformers"
    return "vllm" if "vllm" in runtimes else "hf-mixq"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.removesuffix(chr(10))}\n{fence}"


def _quality_table(summary: Mapping[str, Any]) -> str:
    columns = {f"This checkpoint, {format_size(summary['result_bytes'])}": summary["quality"]}
    if uniform := summary.get("uniform"):
        size = format_size(summary["result_bytes"] + uniform["added_bytes"])
        bits = f" ({uniform['bpw']:.2f} bits per weight)" if "bpw" in uniform else ""  # an older report lacks it
        columns[f"Uniform {uniform['scheme']}{bits}, {size}"] = uniform["quality"]
    cells = [dict(text_rows(quality)) for quality in columns.values()]
    return table([("", *columns), *((title, *(own[title] for own in cells)) for title in cells[0])])


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(item, str) and item not in ("null", "~") for item in items)
