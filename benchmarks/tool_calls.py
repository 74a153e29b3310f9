"""Compares the card's tool-call figure with the calls that llama-server really makes.

python -m benchmarks.tool_calls FLOAT.gguf QUANTIZED.gguf ...
"""

import json
import sys
from pathlib import Path

import httpx2

from hf_mixq.hf.data.tokenize import packaged_lines
from tests.llama_server import serving

MOST_TOKENS = 64


def parsed(calls: list[dict]) -> list[tuple[str, object]]:
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def calls_of(file: Path, chats: list[dict]) -> list[object]:
    """Returns the greedy answer's calls for each chat, or None where the server can't read them."""
    found: list[object] = []
    with serving(file, "--jinja", "-c", 1024, "-np", 1, plain=False) as ask:
        for chat in chats:
            request = {"messages": chat["messages"][:-1], "tools": chat["tools"], "max_tokens": MOST_TOKENS}
            try:
                message = ask("/v1/chat/completions", **request, temperature=0)["choices"][0]["message"]
                found.append(parsed(message.get("tool_calls") or []))
            except (httpx2.HTTPStatusError, json.JSONDecodeError):
                found.append(None)
    return found


def main() -> None:
    chats = packaged_lines("tool_calls.jsonl")
    written = [parsed(chat["messages"][-1]["tool_calls"]) for chat in chats]
    floats = None
    print("| File | The float file's call | The call as written |\n|---|---|---|")
    for file in map(Path, sys.argv[1:]):
        calls = calls_of(file, chats)
        floats = floats or calls
        same, right = (sum(one == other for one, other in zip(calls, them, strict=True)) for them in (floats, written))
        print(f"| {file.name} | {same} of {len(chats)} | {right} of {len(chats)} |", flush=True)


if __name__ == "__main__":
    main()
