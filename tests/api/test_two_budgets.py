"""`--vram` with `--ram`. tests/formats/gguf/test_spilling.py has llama.cpp judge the figures."""

import itertools
import json
import re

import numpy as np
import pytest

import hf_mixq
from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.api.problem import rules_for
from hf_mixq.quant import Layer
from hf_mixq.quant.spill import Needs, Overhead, Spill
from hf_mixq.spec import parse_size, resolve
from hf_mixq.stages.allocation.allocator import Allocator
from hf_mixq.stages.allocation.plans import Budget, Problem, Sensitivities
from hf_mixq.stages.allocation.sides import NOTICEABLE_KL, Budgets
from hf_mixq.stages.allocation.speed import KL_FOR_TIME
from hf_mixq.stages.allocation.units import build_units
from tests import gguf_families, large_configs

pytestmark = pytest.mark.filterwarnings("ignore:The weight files' headers")
GB = 10**9
CONTEXT = 32768
SMALL = ["--num-samples", 2, "--seq-len", 32, "--no-eval", "--effort", "fast", "--context", 256]


def dry(folder, **options):
    found = hf_mixq.plan(folder, config=MixedQuantConfig(**options), dry_run=True)
    (label,) = found["bpw"]
    return {key: value[label] for key, value in found.items() if isinstance(value, dict) and label in value}


# Counted from each model's card: its weights, the cached values for a token, and the weights that a token reads.
BY_HAND = {
    "GLM-4.5-Air": (106.85e9, 46 * 2 * 8 * 128, 12.8e9),
    "GPT-OSS-120B": (116.8e9, 18 * 2 * 8 * 64 * (1 + 768 / CONTEXT), 5.13e9),
    "Qwen3-30B-A3B": (30.53e9, 48 * 2 * 4 * 128, 3.04e9),
    "Llama-3.3-70B": (70.55e9, 80 * 2 * 8 * 128, 69.5e9),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_a_dry_run_agrees_with_a_count_by_hand(tmp_path, name):
    weights, cached, active = BY_HAND[name]
    found = dry(large_configs.write(name, tmp_path), target_vram="24GB", target_ram="64GB", context=CONTEXT)
    card, ram, placement = found["serving_bytes"], found["serving_ram_bytes"], found["placement"]
    assert 23 * GB < card <= 24 * GB and ram + found["unused_ram_bytes"] == 64 * GB >= ram
    assert found["kv_cache_bytes"] == 2 * cached * CONTEXT
    assert found["file_bytes"] == pytest.approx(weights * found["bpw"] / 8, rel=0.005)
    assert 0 < card + ram - found["file_bytes"] - found["kv_cache_bytes"] < 1.5 * GB
    read = placement["card_read_bytes"] + placement["ram_read_bytes"]
    assert active * found["bpw"] / 8 * 0.97 < read < active * 10 / 8
    seconds = placement["card_read_bytes"] / 900e9 + placement["ram_read_bytes"] / 60e9
    assert placement["tokens_a_second"] == pytest.approx(1 / seconds)
    assert (found["cpu_moe_blocks"] == 0) == (placement["cpu_blocks"] > 0) == name.startswith("Llama")
    assert found["bpw"] > (4.25 if name.startswith("GPT") else 6)
    assert (found["unused_ram_bytes"] < 0.5 * GB) == name.startswith("GLM")


@pytest.mark.parametrize("options", [{}, {"format": "gguf"}])
def test_a_moe_that_misses_the_card_is_told_how_much_ram_would_do(tmp_path, options):
    folder = large_configs.write("Qwen3-30B-A3B", tmp_path)
    with pytest.raises(MixqError, match="adding --ram") as error:
        dry(folder, target_vram="6GB", **options)
    assert 'llama.cpp"' not in str(error.value) or not options
    ram = re.search(r"adding --ram (\S+)", str(error.value))[1]
    assert 4 <= dry(folder, target_vram="6GB", target_ram=ram)["bpw"] < 4.6


def test_too_little_is_refused_with_what_would_do_and_very_few_bits_are_announced(tmp_path):
    folder = large_configs.write("Qwen3-30B-A3B", tmp_path)
    with pytest.raises(MixqError, match="the smallest file needs --ram") as error:
        dry(folder, target_vram="4GB", target_ram="1GB")
    least = parse_size(re.search(r"needs --ram (\w[\w.]*B)", str(error.value))[1], "ram")
    assert "Under 2.5" in dry(folder, target_vram="4GB", target_ram=least)["memory_advice"]
    with pytest.raises(MixqError, match="Leave it out, to serve from RAM alone"):
        dry(folder, target_vram="200MB", target_ram="64GB")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"target_ram": "64GB", "runtime": "vllm"}, "--ram.* is for gguf files"),
        ({"target_ram": "64GB", "preset": "Q4_K_M"}, "both set"),
        ({"target_ram": 64}, "Give a unit"),
    ],
)
def test_options_that_conflict_with_it_are_refused(options, said):
    with pytest.raises(MixqError, match=said):
        MixedQuantConfig(**options)


def test_a_cpus_kernel_times_dont_count_on_a_card_alone():
    def weighs(**options):
        return rules_for(resolve(MixedQuantConfig(format="gguf", **options))).weighs_speed

    assert (weighs(target_vram="8GB"), weighs(target_vram="8GB", target_ram="8GB"), weighs()) == (False, True, True)


def small_problem(seed, scale, **options):
    """A tied table and two blocks with experts, few enough options to try them all."""
    layers = [Layer.named("model.embed_tokens", 512, 256, None)]
    for block in range(2):
        layers.append(Layer.named(f"model.layers.{block}.self_attn.o_proj", 256, 256, block))
        layers += [Layer.named(f"model.layers.{block}.mlp.experts.{n}.up_proj", 256, 256, block) for n in range(8)]
    config = MixedQuantConfig(target_vram="1GB", target_ram="1GB", bits=["Q2_K", "Q4_K", "Q6_K", "Q8_0"], **options)
    rules = rules_for(resolve(config))
    spills = [Spill(0), Spill(1), Spill(2), Spill(2, 1), Spill(2, 2)]
    overheads = dict.fromkeys(spills, Overhead(Needs(1000, 500, 0, 0), 0, 0, 0, 200_000, ""))
    problem = Problem(build_units(layers, rules), rules, 0, top_k=2, tied=True, overheads=overheads)
    random = np.random.default_rng(seed)
    weights = {layer.name: scale * random.lognormal() for layer in layers}
    costs = {name: {s: weight * 4.0**-s.bits for s in rules.bits} for name, weight in weights.items()}
    return problem, Sensitivities("test", costs)


def allocated(problem, sensitivities, card, ram):
    budget = Budget.of(problem, resolve(MixedQuantConfig(target_vram=card, target_ram=ram)).target)
    return Allocator(problem, sensitivities).allocate(budget.nbytes, budget.target)


def needs_of(problem, spill, choices):
    return problem.sides.needs(
        spill, np.array([u.stored_bytes(s) for u, s in zip(problem.units, choices, strict=True)])
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_types_and_the_spill_are_the_best_pair(seed):
    problem, sensitivities = small_problem(seed, 100, weigh_speed=False)
    budgets = Budgets(*np.random.default_rng(seed).integers(330_000, 520_000, 2).tolist())

    def score(spill, choices):
        needs = needs_of(problem, spill, choices)
        loss = sum(map(sensitivities.of, problem.units, choices))
        return loss / needs.tokens_a_second**KL_FOR_TIME if budgets.hold(needs) else np.inf

    every = itertools.product(problem.overheads, itertools.product(*(unit.options for unit in problem.units)))
    plan = allocated(problem, sensitivities, *budgets)
    assert score(plan.spill, plan.choices) <= 1.05 * min(itertools.starmap(score, every))


def test_ram_is_left_once_more_bits_no_longer_help():
    plans = {}
    for scale in (0.001, 100):
        problem, sensitivities = small_problem(0, scale)
        plans[scale] = allocated(problem, sensitivities, 900_000, 10**9)
    assert plans[100].bpw > 8
    assert 6.5 < plans[0.001].bpw < 7.5
    assert plans[0.001].cost(small_problem(0, 0.001)[1]) < NOTICEABLE_KL


def test_cards_the_front_page_and_a_plan_keep_the_placement(cli, hub, tmp_path):
    folder = gguf_families.build("qwen3_moe", tmp_path / "moe")
    whole = dry(folder, target_vram="1GB", target_ram="1GB", context=256, bits="Q4_0")["serving_bytes"]
    card = whole - 20_000
    out = tmp_path / "out"
    status, printed, errors = cli("quantize", folder, "--vram", card, "--ram", "1GB", *SMALL, "-o", out)
    assert status == 0, errors
    flags = json.loads((out / "quantization_report.json").read_text())["summary"]["serving"]["placement"]["flags"]
    text = (out / "README.md").read_text()
    assert "--n-cpu-moe" in flags and len(re.findall(rf"^llama-\w+ -m .* {flags}", text, re.MULTILINE)) == 2
    for shown in (text, printed):
        assert all(words in shown for words in ("Weights that a token reads", "900 GB/s", "RAM left"))

    assert cli("quantize", folder, "--plan", out, *SMALL[:-2], "-o", tmp_path / "again")[0] == 0
    assert f"-c 256 -np 1 {flags}" in (tmp_path / "again/README.md").read_text()

    assert cli("push", out, "me/moe-GGUF")[0] == 0
    front = hub.files("me/moe-GGUF")["README.md"].decode()
    assert "| On a card alone | With the experts in RAM |" in front
    assert re.search(r"\.gguf\) \|[^|]+(\| [^|]+ on the card and [^|]+ of RAM ){2}", front)
