"""The model card. hf-mixq owns the part between its two marks; whatever stands outside them is the user's."""

import difflib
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
from hf_mixq.utils.io import fingerprint
from hf_mixq.utils.sizes import format_size

CARD, PICTURE = "README.md", "bits.png"
BEGIN = "<!-- hf-mixq: begin. This part is rewritten at each save; text outside it is kept. -->"
END = "<!-- hf-mixq: end -->"
_INHERITED = ("license", "license_name", "license_link", "language")
_FRONT = re.compile(r"\A\s*---[ \t]*\n(.*?\n)?---[ \t]*(?:\n|\Z)", re.DOTALL)
_MODEL_LINE = re.compile(r"^(model_id, revision = |vllm serve ).*$", re.MULTILINE)
_GENERATED = re.compile(r"<!-- hf-mixq: generated metadata ([0-9a-f ]*)-->")
_MOST_METADATA_VALUES = 100_000


def _split(card: str, loader: Any = yaml.SafeLoader) -> tuple[dict[str, Any], str]:
    card = card.removeprefix("\ufeff").replace("\r\n", "\n")
    if not (front := _FRONT.match(card)):
        return {}, card
    try:
        metadata = yaml.load(front[1] or "", loader) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise MixqError(f"{CARD} has broken YAML at its top ({first_line(error):.200}). Mend it.") from error
    if not isinstance(metadata, dict):  # prose between two rules
        return {}, card
    pending: list[Any] = [metadata]
    for _ in range(_MOST_METADATA_VALUES):  # aliases can make a few lines stand for billions of values
        if not pending:
            return metadata, card[front.end() :]
        if isinstance(value := pending.pop(), dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
    raise MixqError(f"{CARD} has over {_MOST_METADATA_VALUES:,} values in the YAML at its top. Shorten it.")


def _join(metadata: Mapping[str, Any], body: str) -> str:
    return f"---\n{yaml.safe_dump(dict(metadata), sort_keys=False, allow_unicode=True)}---\n\n{body.strip()}\n"


def as_text(name: object) -> str:
    """Markdown that shows `name` as it is."""
    markup = r"[^\w .,:/-]|(?<![^\W_])_|_(?![^\W_])|^-|:(?=//)|(?<=www)\.|(?<=\d)\.(?= )"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", " ".join(str(name).split()))


def _facts(metadata: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The keys with their values, and each tag by itself."""
    tags = metadata.get("tags") or []
    each_tag = [("tags", str(tag)) for tag in (tags if isinstance(tags, list) else [tags])]
    return [item for item in metadata.items() if item[0] != "tags"] + each_tag


def _mark(fact: tuple[str, Any]) -> str:
    return fingerprint(repr(fact))[:8]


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
        base = _split(base_card, yaml.BaseLoader)[0]  # all as strings: Norwegian is `no`
    except MixqError:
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
    metadata = data.to_dict()
    card = ModelCard.from_template(
        ModelCardData(),  # the metadata is added below, since ModelCard would end it at a `---` inside a value
        template_str=(files("hf_mixq.report") / "card.md.jinja").read_text("utf-8"),
        begin=BEGIN,
        end=END,
        marks=" ".join(map(_mark, _facts(metadata))),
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
    return _join(metadata, re.sub(r"\n{3,}", "\n\n", card.text))


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(item, str) and item not in ("null", "~") for item in items)


def _sections(body: str) -> tuple[str, str, str]:
    before, begin, rest = body.partition(BEGIN)
    ours, end, after = rest.partition(END)
    return (before.strip(), begin + ours + end, after.strip()) if end else ("", "", body.strip())


def merge_cards(card: str, existing: str) -> str:
    """`card`, with the text and metadata that a user has put into `existing`. Where both have edits, `card` wins."""
    (metadata, body), (their_metadata, their_body) = _split(card), _split(existing)
    (before, ours, after), (their_before, theirs, their_after) = _sections(body), _sections(their_body)
    merged: dict[str, Any] = {}
    for key, value in (*_facts(metadata), *_edits(their_metadata, theirs), *_edits(metadata, ours)):
        merged[key] = list(dict.fromkeys([*merged.get(key, ()), value])) if key == "tags" else value
    if ours:  # an older card may have been written for another model
        merged |= {key: metadata[key] for key in ("base_model", "base_model_relation") if key in metadata}
    parts = (_united(before, their_before, after), ours, _united(after, their_after, before))
    return _join(merged, "\n\n".join(filter(None, parts)))


def _edits(metadata: Mapping[str, Any], ours: str) -> list[tuple[str, Any]]:
    """The metadata that hf-mixq didn't write. Its part of the card lists a mark for each fact that it did."""
    generated = found[1].split() if (found := _GENERATED.search(ours)) else []
    return [fact for fact in _facts(metadata) if _mark(fact) not in generated]


def _paragraphs(text: str) -> list[str]:
    """A fenced block is one paragraph, whatever blank lines it holds."""
    found: list[str] = []
    is_fenced = False
    for part in text.split("\n\n") if text else ():
        found.append(f"{found.pop()}\n\n{part}" if is_fenced else part)
        is_fenced ^= len(re.findall(r"^\s*(?:```|~~~)", part, re.MULTILINE)) % 2 == 1
    return found


def _united(text: str, other: str, elsewhere: str) -> str:
    """`text`, with those paragraphs of `other` in their places that neither it nor `elsewhere` has."""
    ours, theirs = _paragraphs(text), _paragraphs(other)
    known = {paragraph.strip() for paragraph in (*ours, *_paragraphs(elsewhere))}
    united: list[str] = []
    for _, start, end, their_start, their_end in difflib.SequenceMatcher(None, ours, theirs).get_opcodes():
        united += ours[start:end] + [new for new in theirs[their_start:their_end] if new.strip() not in known]
    return "\n\n".join(united)


def _edit_ours(card: str, edit: Callable[[str], str]) -> str:
    ours = _sections(card)[1]
    return card.replace(ours, edit(ours)) if ours else card


def with_tags(card: str, tags: Sequence[str]) -> str:
    names = [tags] if isinstance(tags, str) else list(tags)
    return merge_cards(card, _join({"tags": names}, ""))


def for_repository(card: str, repo_id: str, revision: str | None) -> str:
    """Snippets that name the repository, where a local card's name the current folder."""
    lines = {
        "model_id, revision = ": f"{json.dumps(repo_id)}, {json.dumps(revision) if revision else None}",
        "vllm serve ": shlex.join([repo_id, *(["--revision", revision] if revision else [])]),
    }
    return _edit_ours(card, lambda ours: _MODEL_LINE.sub(lambda match: match[1] + lines[match[1]], ours))


def as_gptq_card(card: str, widened_layers: int, file_bytes: int) -> str:
    note = (
        f"> **GPTQ export**, {format_size(file_bytes)}. {widened_layers} layers were widened from 2 or 3 bits to 4 "
        "without loss. The quality below holds; the sizes, widths and reports are those before the export. All layers "
        "now run on vLLM's 4- and 8-bit GPTQ kernels, on ROCm too.\n\n## Size"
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
