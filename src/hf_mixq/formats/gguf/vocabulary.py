"""Turns a tokenizer into GGUF metadata. We trust the loaded tokenizer over what the converter guesses from files."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenizers import Regex, pre_tokenizers

from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.spec import MixqError, listing

# A text for comparing tokenizers. It starts with a letter, since SentencePiece tokenizers and llama.cpp treat a space
# at the start of a text differently.
PROBE = (
    "The keeper's lamp turned all night, and WE'RE told that 1234567 ships, or 3.14% of them, came home.\n\n"
    "  def camelCase(x_1):\n\treturn {'a': [x_1 // 10]}  # done?!/\r\n"
    "El niño leyó 42 páginas. Привет, мир! 今日は2026年です。 🙂   In the end, the function "
    "returns a dictionary whose values are evaluated before anything else is done with them."
)
# This word's combining marks tell the "qwen2" pattern from the "qwen35" one. It is not in `PROBE`, since llama.cpp only
# approximates some of the patterns on such marks.
_MARKS = " नमस्ते"
_PHI3 = re.compile("(phi)-?3", re.IGNORECASE)
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# llama.cpp's pre-tokenizers, by its names for them. Each value says whether a word that is in the vocabulary whole
# skips the merges, and lists the regexes that split a text into words.
_PRE_TOKENIZERS: dict[str, tuple[bool, Sequence[str]]] = {
    "gpt-2": (False, [_GPT2]),
    "smollm": (False, [r"\p{N}", _GPT2]),
    "qwen2": (False, [_by_letters("")]),
    "qwen35": (False, [_by_letters("", r"\p{L}\p{M}")]),
    "dbrx": (False, [_by_letters("{1,3}")]),
    "llama-bpe": (True, [_by_letters("{1,3}")]),
    "tekken": (True, [_by_case("", "")]),
    "gpt-4o": (False, [_by_case("{1,3}", f"{_ENDINGS}?")]),
}
# llama.cpp stops at these tokens by their text. It also stops at the EOS token and at the tokens of `_STOP_KEYS`.
_STOPS_BY_TEXT = (
    "<|eot_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<|endoftext|>", "<|eom_id|>",
    "<|end_of_text|>", "<end_of_utterance>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>",
)  # fmt: skip
_STOP_KEYS = ("eot", "eom", "fim_pad", "fim_sep", "fim_rep")
_INFILL_START = re.compile(r"▁?<[|｜]?(fim.?(prefix|begin)|code_prefix|prefix|PRE)[|｜]?>")


def _bpe(tokenizer: Any) -> Mapping[str, Any] | None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    return model if model.get("type") == "BPE" else None


def _tokens(tokenizer: Any, count: int) -> list[str]:
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    return [by_id.get(number, f"[PAD{number}]") for number in range(count)]


def _scores(tokens: Sequence[str], bpe: Mapping[str, Any]) -> list[float]:
    """Scores each token by minus the rank of the first merge that makes it.

    llama.cpp joins the pair whose result scores highest, and Transformers takes the earliest merge, so they then agree.
    """
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
    return [-float(ranks.get(token, len(bpe["merges"]))) for token in tokens]


def _types(gguf: GgufModel, tokenizer: Any, tokens: Sequence[str], is_gemma4: bool) -> Iterator[int]:
    from gguf import TokenType

    known = tokenizer.get_vocab()
    added = tokenizer.added_tokens_decoder
    converted = dict(zip(*(gguf.get(f"tokenizer.ggml.{key}") or () for key in ("tokens", "token_type")), strict=False))
    for number, token in enumerate(tokens):
        # The converter makes some of Gemma 4's markers user-defined, so that the parser of tool calls sees them.
        if is_gemma4 and converted.get(token) == TokenType.USER_DEFINED:
            yield TokenType.USER_DEFINED
        elif token not in known:
            yield TokenType.UNUSED
        elif number not in added:
            yield _ordinary_type(token)
        elif converted.get(token) == TokenType.CONTROL:
            yield TokenType.CONTROL
        elif token == tokenizer.unk_token:
            yield TokenType.UNKNOWN
        else:
            yield TokenType.CONTROL if added[number].special else TokenType.USER_DEFINED


def _ordinary_type(token: str) -> int:
    from gguf import TokenType

    return TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else TokenType.NORMAL


def sentencepiece_file(tokenizer: Any) -> bytes | None:
    """Builds a tokenizer.model for a BPE with byte fallback. Only the tokens matter: types and scores are set later."""
    from gguf import TokenType
    from sentencepiece import sentencepiece_model_pb2

    bpe = _bpe(tokenizer)
    if not bpe or not bpe.get("byte_fallback"):
        return None
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    for number, token in enumerate(_tokens(tokenizer, len(bpe["vocab"]))):
        is_unknown = number == (tokenizer.unk_token_id or 0)
        model.pieces.add(piece=token, type=TokenType.UNKNOWN if is_unknown else _ordinary_type(token))
    return bytes(model.SerializeToString())


def vocabulary_keys(gguf: GgufModel, tokenizer: Any, predicts_tokens: bool) -> dict[str, Any]:
    """Returns what the `tokenizer.ggml` keys should hold. Any but a BPE tokenizer stays as the converter wrote it."""
    from gguf import TokenType

    kind = gguf.get("tokenizer.ggml.model")
    bpe = _bpe(tokenizer)
    if not bpe or kind not in ("llama", "gpt2", "gemma4"):
        return {}
    if not bpe.get("byte_fallback"):
        kind = "gpt2"
    elif kind != "gemma4":
        kind = "llama"
    tokens = _tokens(tokenizer, gguf.tensors["token_embd.weight"].shape[0])
    types = list(map(int, _types(gguf, tokenizer, tokens, kind == "gemma4")))
    keys: dict[str, Any] = {"model": kind, "tokens": tokens, "token_type": types}
    if kind != "llama":
        # llama.cpp needs at least one merge. The stand-in "ab ab" never applies, since no other merge makes "ab".
        keys["merges"] = [" ".join(part.replace(" ", "Ġ") for part in pair) for pair in bpe["merges"]] or ["ab ab"]
    if kind == "gpt2":
        keys |= {"pre": _pre_tokenizer(tokenizer, bpe, gguf.get("tokenizer.ggml.pre")), "scores": None}
    else:
        keys["scores"] = _scores(tokens, bpe)
        # llama.cpp prints a user-defined token, and looks for it in a text, without turning "▁" into a space.
        keys["tokens"] = [
            token.replace("▁", " ") if token_type == TokenType.USER_DEFINED else token
            for token, token_type in zip(tokens, types, strict=True)
        ]
    if kind == "llama":
        keys |= {"add_space_prefix": tokenizer.tokenize("a")[0].startswith("▁"), "merges": None, "pre": "default"}
    if kind != "gemma4":
        keys |= _framing(tokenizer)
    # A tokenizer that was saved for training adds EOS to every text, and llama.cpp would then add it to every prompt.
    if predicts_tokens:
        keys["add_eos_token"] = None if gguf.get("tokenizer.ggml.add_eos_token") is None else False
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _name(gguf, tokenizer)


def _name(gguf: GgufModel, tokenizer: Any) -> dict[str, Any]:
    """Returns a `general.name` that says Phi-3 only if the tokenizer drops the spaces after special tokens.

    Phi-3's tokenizer does that, and llama.cpp does it too for any model whose name says Phi-3.
    """
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    name = gguf.get("general.name") or ""
    if added.keys() >= {"<unk>", "<s>", "</s>", "<|endoftext|>"} and any(token.rstrip for token in added.values()):
        return {"general.name": name if _PHI3.search(name) else f"{name} (Phi-3)"}
    return {"general.name": _PHI3.sub(r"\1 3", name) or None}


def _framing(tokenizer: Any) -> dict[str, Any]:
    """Returns the keys that make llama.cpp add the BOS and EOS tokens that the tokenizer adds to a text.

    llama.cpp can add only one token at each end. Any others must come from a chat template.
    """
    plain, framed = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (False, True))
    start = framed.index(plain[0])
    ending = framed[start + len(plain) :]
    keys = {"add_bos_token": start == 1, "add_eos_token": ending == [tokenizer.eos_token_id]}
    if start == 1:
        keys["bos_token_id"] = framed[0]
    return keys


def _pre_tokenizer(tokenizer: Any, bpe: Mapping[str, Any], theirs: str | None) -> str:
    # The converter recognized a pre-tokenizer that our table lacks, so its name is kept.
    if theirs not in (None, "default", *_PRE_TOKENIZERS):
        return str(theirs)
    backend = tokenizer.backend_tokenizer
    probe = PROBE + _MARKS
    text = backend.normalizer.normalize_str(probe) if backend.normalizer else probe
    meant = backend.pre_tokenizer and [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    def splits_alike(name: str) -> bool:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PRE_TOKENIZERS[name][1]]
        whole = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
        return bool(meant == [word for word, _ in whole.pre_tokenize_str(probe)])

    matching = list(filter(splits_alike, _PRE_TOKENIZERS))
    if not matching:
        raise MixqError(
            "llama.cpp has no pre-tokenizer that splits text as this tokenizer does, so it would feed the model other "
            "tokens. If the newest llama.cpp has one, give its checkout as base_gguf. Otherwise use another runtime."
        )
    return min(matching, key=lambda name: (name != theirs, _PRE_TOKENIZERS[name][0] != bool(bpe.get("ignore_merges"))))


def special_keys(gguf: GgufModel, tokenizer: Any, stops: Sequence[int]) -> dict[str, Any]:
    """Returns the keys for the special tokens, for every token in `stops`, and for the chat templates."""
    count = len(gguf.get("tokenizer.ggml.tokens") or ())
    ids = {"bos": tokenizer.bos_token_id, "eos": tokenizer.eos_token_id, "unknown": tokenizer.unk_token_id}
    if gguf.get("tokenizer.ggml.add_bos_token"):
        del ids["bos"]
    stops = [token for token in dict.fromkeys(stops) if 0 <= token < count]
    # A chat model may end its answers with a token other than the tokenizer's EOS. The converter may have chosen it.
    converted_eos = gguf.get("tokenizer.ggml.eos_token_id")
    if converted_eos in stops and not gguf.get("tokenizer.ggml.add_eos_token"):
        ids["eos"] = converted_eos
    if ids["eos"] is None:
        ids["eos"] = next(iter(stops), None)
    # llama.cpp writes the tokens of the last two `_STOP_KEYS` into every infill prompt. So in a model that can infill,
    # those two keys can't be given stop tokens.
    can_infill = gguf.get("tokenizer.ggml.fim_pre_token_id") or any(
        map(_INFILL_START.fullmatch, tokenizer.get_added_vocab())
    )
    slots = {key: gguf.get(f"tokenizer.ggml.{key}_token_id") for key in _STOP_KEYS[: -2 if can_infill else None]}
    covered = (ids["eos"], *slots.values())
    left = [
        token
        for token in stops
        if token not in covered and tokenizer.convert_ids_to_tokens(token) not in _STOPS_BY_TEXT
    ]
    free = [key for key, token in slots.items() if token not in stops]
    if len(left) > len(free):
        raise MixqError(
            f"llama.cpp has no room for the stop tokens {listing(left[len(free) :])}, and would write on past them. "
            "Take those that the model never writes out of eos_token_id in its generation config."
        )
    ids |= dict(zip(free, left, strict=False))
    keys: dict[str, Any] = {
        f"tokenizer.ggml.{role}_token_id": token for role, token in ids.items() if token is not None and token < count
    }
    if len(stops) > 1:
        keys["tokenizer.ggml.eos_token_ids"] = stops  # Ollama's own engine reads this
    templates = tokenizer.chat_template
    if templates:
        named = dict(templates) if isinstance(templates, dict) else {"default": templates}
        keys |= {key: None for key in gguf.metadata if key.startswith("tokenizer.chat_template")}
        keys["tokenizer.chat_template"] = named.pop("default", None)
        keys["tokenizer.chat_templates"] = sorted(named) or None
        keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return keys
