"""A chat template as a Go template. Ollama runs no Jinja, and prompts with bare text if it doesn't know a model's."""

import json
import re

from transformers.utils.chat_template_utils import render_jinja_template

from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.hf.data.dates import with_fixed_date

_TURN, _DATE = "MixqTurn", "MixqDate"  # words that no filter of a template changes
_ROLES = ("user", "assistant", "user")


def go_template(gguf: GgufModel) -> str | None:
    """For plain turns, without tools. It has no line break, single quote or backtick, so a command can hold it."""
    if not (plain := _around_turns(gguf, _ROLES)):
        return None
    start, to_answer, to_user, last = map(_printed, plain)
    if system := _around_turns(gguf, ("system", *_ROLES)):
        start = "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}" % (*map(_printed, system[:2]), start)  # noqa: UP031
    return "".join(
        (
            start, '{{ range $i, $_ := .Messages }}{{ if ne .Role "system" }}{{ .Content }}',
            '{{ if eq .Role "assistant" }}', to_user, "{{ else if eq (len (slice $.Messages $i)) 1 }}", last,
            "{{ else }}", to_answer, "{{ end }}{{ end }}{{ end }}",
        )
    )  # fmt: skip


def _around_turns(gguf: GgufModel, roles: tuple[str, ...]) -> list[str] | None:
    """The text before, between and after the turns of a conversation, or None if the template takes no such one."""
    tokens, source = gguf.get("tokenizer.ggml.tokens"), gguf.get("tokenizer.chat_template")
    ids = {name: gguf.get(f"tokenizer.ggml.{name}_id") for name in ("bos_token", "eos_token")}
    special = {name: tokens[number] for name, number in ids.items() if number is not None}
    for content in (_TURN, [{"type": "text", "text": _TURN}]) if source else ():
        try:
            (text,), _ = render_jinja_template(
                [[{"role": role, "content": content} for role in roles]], add_generation_prompt=True,
                chat_template=with_fixed_date(source, lambda _: _DATE), **special,
            )  # fmt: skip
        except Exception:  # a template raises what it likes
            continue
        if gguf.get("tokenizer.ggml.add_bos_token"):
            text = text.removeprefix(special.get("bos_token", ""))
        if len(parts := text.split(_TURN)) == len(roles) + 1:
            return list(parts)
    return None


def _printed(text: str) -> str:
    def literal(part: str) -> str:
        quoted = json.dumps(part, ensure_ascii=False)
        return "{{ " + re.sub(r"['`]", lambda match: f"\\u{ord(match[0]):04x}", quoted) + " }}" if part else ""

    return "{{ currentDate }}".join(map(literal, text.split(_DATE)))
