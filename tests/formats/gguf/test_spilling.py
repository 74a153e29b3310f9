"""Two budgets, judged by the buffers that llama.cpp logs for a software GPU when it runs the card's command."""

import json
import re
import shlex
from functools import partial

import pytest
import transformers as tf

import hf_mixq
from hf_mixq import MixedQuantConfig
from hf_mixq.formats.gguf import programs
from tests import gguf_families, shapes, tiny
from tests.llama_cpp import logged_memory

pytestmark = pytest.mark.llama_cpp
FEW_TOKENS = shapes.TEXT | {"vocab_size": 2048}
EXPERTS = {"moe_intermediate_size": 512, "num_experts": 16, "num_experts_per_tok": 4}
MODELS = {
    **{name: (name, config) for name, config in shapes.SHAPES.items() if name != "mistral"},
    "wide window": ("gemma2", lambda: tf.Gemma2Config(**FEW_TOKENS, head_dim=64, query_pre_attn_scalar=64)),
    "moe": ("qwen3_moe", lambda: tf.Qwen3MoeConfig(**FEW_TOKENS, **EXPERTS, norm_topk_prob=True)),
    "tied moe": ("granitemoe", lambda: tf.GraniteMoeConfig(**FEW_TOKENS, tie_word_embeddings=True)),
    "hybrid moe": ("qwen3_5_moe", lambda: tf.Qwen3_5MoeTextConfig(**FEW_TOKENS, **shapes.LINEAR, **EXPERTS)),
    "multimodal": (
        "qwen3_5_vision",
        lambda: tf.Qwen3_5Config(
            text_config=FEW_TOKENS | shapes.LINEAR, vision_config=tiny.QWEN_VISION | {"out_hidden_size": 512}
        ),
    ),
    **{f"tiny {name}": (name, None) for name in ("llama3", "qwen3_moe", "qwen3_5_mtp", "glm4_moe")},
}
TYPES = ["Q4_0", "Q8_0"]
near = partial(pytest.approx, rel=0.05, abs=1.5e6)  # the gaps between a tiny model's tensors are too large a share


def card_command(out):
    words = shlex.split(re.search(r"^llama-server (.*)", (out / "README.md").read_text(), re.MULTILINE)[1])
    return [out / word if word.endswith(".gguf") else word for word in words]


def roomy(folder, context, **options):
    """What the smallest file needs on a card that holds all of it."""
    config = MixedQuantConfig(target_vram="1GB", target_ram="1GB", context=context, bits=TYPES[0], **options)
    (placement,) = hf_mixq.plan(folder, config=config, dry_run=True)["placement"].values()
    return placement


@pytest.mark.parametrize("name", MODELS)
def test_the_cards_command_keeps_each_side_within_its_budget(quantize, tmp_path, monkeypatch, name):
    monkeypatch.setattr(programs, "_PROGRAMS", ("no such program",))  # random weights this wide predict chaotically
    family, config = MODELS[name]
    folder = gguf_families.build(family, tmp_path / family, config)
    tiny.edit_json(folder / "config.json", max_position_embeddings=4096)
    context = 4096 if config else 2048
    whole = roomy(folder, context)
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors")) // 4
    cards = [whole["card_bytes"] * 2, whole["card_bytes"] - weights // 4, whole["card_bytes"] - weights // 2, None]
    for number, card in enumerate(cards):
        out = tmp_path / f"out-{number}"
        options = {"bits": TYPES, "effort": "fast", "num_samples": 2, "context": context}
        quantize(folder, target_vram=card, target_ram="1GB", **options).save_pretrained(out)
        serving = json.loads((out / "quantization_report.json").read_text())["summary"]["serving"]
        on_card, in_ram = logged_memory(*card_command(out))
        assert on_card <= (card or 0)
        assert (serving["total_bytes"], serving["ram_bytes"]) == near((on_card, in_ram)), number
