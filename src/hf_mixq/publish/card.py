"""The model card. hf-mixq owns the part between its two marks; whatever stands outside them is the user's."""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from hf_mixq.errors import MixqError, first_line
from hf_mixq.model.source import LICENCE_FILES, is_one_of
from hf_mixq.sizes import format_size

CARD, PICTURE = "README.md", "bits.png"
BEGIN = "<!-- hf-mixq: begin. This part is rewritten at each save; text outside it is kept. -->"
END = "<!-- hf-mixq: end -->"
_INHERITED = ("license", "license_name", "license_link", "language")
_FRONT = re.compile(r"\A\s*---[ \t]*\n(.*?\n)?---[ \t]*(?:\n|\Z)", re.DOTALL)
_MODEL_LINE = re.compile(r"^(model_id, revision = |vllm serve ).*$", re.MULTILINE)


def _split(card: str) -> tuple[dict[str, Any], str]:
    card = card.replace("\r\n", "\n")
    front = _FRONT.match(card)
    metadata = yaml.safe_load(front[1] or "") if front else None
    return metadata if isinstance(metadata, dict) else {}, card[front.end() :] if front else card


def _join(metadata: Mapping[str, Any], body: str) -> str:
    return f"---\n{yaml.safe_dump(dict(metadata), sort_keys=False, allow_unicode=True)}---\n\n{body.strip()}\n"


def as_text(name: object) -> str:
    """Markdown that shows `name` as it is."""
    return re.sub(r"[^\w .,:/-]|\b_|_\b", lambda match: f"&#{ord(match[0])};", " ".join(str(name).split()))


def render_card(
    summary: Mapping[str, Any],
    coverage: Mapping[str, Any],
    *,
    base_card: str,
    base_is_on_hub: bool,
    companions: Sequence[str],
    command: str,
    auto_class: str,
    has_chat_template: bool,
    remote_code: bool,
) -> str:
    try:
        base = _split(base_card)[0]
    except (yaml.YAMLError, RecursionError):
        base = {}
    needs = summary["requirements"]
    tags = ["hf-mixq", "mixed-precision", "quantized"]
    tags += ["auto-round"] * ("transformers" in needs["runtimes"]) + ["vllm"] * ("vllm" in needs["runtimes"])
    data = ModelCardData(
        **{key: base[key] for key in _INHERITED if _is_plain(base.get(key))},
        **({"base_model": summary["base_model"], "base_model_relation": "quantized"} if base_is_on_hub else {}),
        library_name="transformers",
        pipeline_tag="text-generation" if auto_class == "AutoModelForCausalLM" else "image-text-to-text",
        tags=tags,
    )
    card = ModelCard.from_template(
        data,
        template_str=(files("hf_mixq.publish") / "card.md.jinja").read_text("utf-8"),
        begin=BEGIN,
        end=END,
        picture=PICTURE,
        text=as_text,
        size=format_size,
        summary=summary,
        quality=summary["quality"],
        needs=needs,
        coverage=coverage,
        base_is_on_hub=base_is_on_hub,
        licences=[name for name in companions if is_one_of(name, LICENCE_FILES)],
        command=command.replace("<!--", "<!''--"),  # the same to a shell, but no longer able to pose as a mark
        fence="`" * max(3, 1 + max(map(len, re.findall("`+", command)), default=0)),
        auto_class=auto_class,
        has_chat_template=has_chat_template,
        trust=", trust_remote_code=True" if remote_code else "",
    )
    return _join(card.data.to_dict(), re.sub(r"\n{3,}", "\n\n", card.text))


def _is_plain(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


def _sections(body: str) -> tuple[str, str, str]:
    before, begin, rest = body.partition(BEGIN)
    ours, end, after = rest.partition(END)
    return (before.strip(), begin + ours + end, after.strip()) if end else ("", "", body.strip())


def merge_cards(card: str, existing: str) -> str:
    """`card`, with the text and metadata that a user has put into `existing`."""
    try:
        (metadata, body), (their_metadata, their_body) = _split(card), _split(existing)
    except yaml.YAMLError as error:
        raise MixqError(f"The existing README.md has broken YAML at its top ({first_line(error)}). Mend it.") from error
    (before, ours, after), (their_before, theirs, their_after) = _sections(body), _sections(their_body)

    def both(first: str, second: str) -> str:
        return first if second in body else second if first in second else f"{first}\n\n{second}"

    merged = (
        metadata
        | their_metadata
        | {key: metadata[key] for key in ("base_model", "base_model_relation") if key in metadata}
    )
    tags = [
        tag for source in (metadata, their_metadata) if isinstance(source.get("tags"), list) for tag in source["tags"]
    ]
    merged |= {"tags": list(dict.fromkeys(map(str, tags)))} if tags else {}
    parts = (both(before, their_before), ours or theirs, both(after, their_after))
    return _join(merged, "\n\n".join(filter(None, parts)))


def _edit_ours(card: str, edit: Callable[[str], str]) -> str:
    ours = _sections(card)[1]
    return card.replace(ours, edit(ours)) if ours else card


def with_tags(card: str, tags: Sequence[str]) -> str:
    return merge_cards(card, _join({"tags": list(tags)}, "")) if tags else card


def for_repository(card: str, repo_id: str, revision: str | None) -> str:
    """Snippets that name the repository, where a local card's name the current folder."""

    lines = {
        "model_id, revision = ": f"{json.dumps(repo_id)}, {json.dumps(revision) if revision else None}",
        "vllm serve ": shlex.join([repo_id, *(["--revision", revision] if revision else [])]),
    }
    return _edit_ours(card, lambda ours: _MODEL_LINE.sub(lambda match: match[1] + lines[match[1]], ours))


def as_gptq_card(card: str, widened_layers: int, file_bytes: int) -> str:
    note = (
        f"> **GPTQ export**, {format_size(file_bytes)}. {widened_layers} layers were widened from 2 or 3 bits to 4 without "
        "loss. The quality below holds; the sizes, widths and reports are those before the export. All layers now run on "
        "vLLM's 4- and 8-bit GPTQ kernels, on ROCm too.\n\n## Size"
    )

    def edit(ours: str) -> str:
        ours = ours.replace("## Size", note, 1).replace(", AutoTokenizer\n", ", AutoRoundConfig, AutoTokenizer\n")
        ours = ours.replace('device_map="auto"', 'device_map="auto", quantization_config=AutoRoundConfig()')
        return re.sub(
            r"(\n`{3,}\n+(?:[^\n]*\n+)?" + re.escape(END) + ")",
            r"\nhf-mixq export quantized --format gptq -o gptq\1",
            ours,
        )

    return _edit_ours(card, edit)
