"""Dry runs for another machine."""

import json

import pytest
import transformers as tf

import hf_mixq
from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.spec.sizes import parse_machine
from tests.gpu import large_moe

GB = 10**9
pytestmark = pytest.mark.xdist_group("machine")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("24GB,128GB", (1, 24 * GB, 128 * GB)),
        (" 8 X 80gb, 1TB", (8, 80 * GB, 1000 * GB)),
        ("2×24G;64GiB", (2, 24 * GB, 64 << 30)),
        ("0,64GB", (0, 0, 64 * GB)),
        ("0GB,64GB", (0, 0, 64 * GB)),
    ],
)
def test_a_machine_as_people_type_it(text, meant):
    assert parse_machine(text) == meant


@pytest.mark.parametrize("text", ["24GB", "24,128", "24GB,0", "", "a100,64GB", "24GB,64GB,1TB", "8x,1TB"])
def test_a_wrong_machine_is_refused(cli, text):
    status, _, errors = cli("plan", "any/model", "--dry-run", "--machine", text)
    assert status and "24GB,128GB" in errors


def test_only_a_dry_run_takes_a_machine(cli):
    assert "--max-memory" in cli("quantize", "any/model", "-o", "out", "--machine", "24GB,128GB")[2]
    with pytest.raises(MixqError, match="dry_run=True"):
        hf_mixq.plan("any/model", machine="24GB,128GB")


@pytest.mark.filterwarnings("ignore:The weight files")
def test_deepseek_v3_fits_one_24_gb_card(tmp_path):
    tf.DeepseekV3Config(
        dtype="bfloat16", num_hidden_layers=6, quantization_config={"quant_method": "fp8"}
    ).save_pretrained(tmp_path)
    fitting, small = (hf_mixq.plan(tmp_path, dry_run=True, machine=text) for text in ("24GB,128GB", "8GB,4GB"))
    assert (
        fitting["fits"] and 8 * GB < fitting["least_memory_bytes"]["gpu"] <= fitting["memory_bytes"]["gpu"] <= 24 * GB
    )
    assert fitting["disk_parts"]["source"] == pytest.approx(0.52 * fitting["source_bytes"], rel=0.03)
    assert not small["fits"] and "GPU memory and" in small["why_not"] and "RAM" in small["why_not"]


@pytest.mark.filterwarnings("ignore:The weight files")
def test_the_figures_follow_the_machine_and_cover_the_family(cli, tmp_path):
    large_moe.config(6, 128).save_pretrained(tmp_path)

    def dry(machine, presets="Q4_K_M", *more):
        return cli("quantize", tmp_path, "--preset", presets, "-o", "out", "--dry-run", "--machine", machine, *more)[1]

    held, offloaded, several, alone = (
        json.loads(dry(text, "Q4_K_M", "--json")) for text in ("80GB,64GB", "6GB,3GB", "4x80GB,64GB", "0,64GB")
    )
    assert held["weight_bytes"]["gpu"] == sum(offloaded["weight_bytes"].values()) and offloaded["weight_bytes"]["disk"]
    assert "writing text" in held["seconds"] and "writing text" not in offloaded["seconds"]
    assert several["seconds"]["rounding"] < held["seconds"]["rounding"] < alone["seconds"]["rounding"]
    assert alone["memory_bytes"]["gpu"] == 0 and any("disk reads" in line for line in offloaded["assumptions"])

    family = json.loads(dry("80GB,64GB", "Q3_K_M,Q4_K_M,Q8_0", "--json"))
    sizes = family["file_bytes"].values()
    assert family["disk_bytes"] == pytest.approx(family["source_bytes"] + sum(sizes) + max(sizes), rel=0.05)
    assert held["seconds"]["total"] < family["seconds"]["total"] < 3 * held["seconds"]["total"]
    printed = dry("80GB,64GB", "Q3_K_M,Q4_K_M,Q8_0")
    assert all(words in printed for words in ("Fits", "GPU memory", "in all", "for all 3 sizes", "Assumed"))
    assert hf_mixq.plan(tmp_path, config=MixedQuantConfig(preset="Q8_0"), dry_run=True)["machine"]["ram_bytes"] > 0


@pytest.mark.filterwarnings("ignore:The weight files")
def test_the_memory_counts_each_resident_sizes_copy_of_the_experts(cli, tmp_path):
    large_moe.config(2, 32).save_pretrained(tmp_path)

    def ram(presets):
        words = ("--preset", presets, "--num-samples", 1, "-o", "out", "--dry-run", "--machine", "0,64GB", "--json")
        return json.loads(cli("quantize", tmp_path, *words)[1])["memory_bytes"]["ram"]

    experts = 4 * 32 * 3 * 2048 * 768
    assert ram("Q3_K_M,Q4_K_M,Q5_K_M") - ram("Q4_K_M") == pytest.approx(2 * experts, rel=0.1)


@pytest.mark.filterwarnings("ignore:The weight files")
def test_a_dry_run_needs_no_output_and_keeps_to_max_memory(cli, tmp_path):
    large_moe.config(6, 128).save_pretrained(tmp_path)

    def places(*flags):
        words = ("--dry-run", "--machine", "80GB,64GB", "--json", *flags)
        return json.loads(cli("quantize", tmp_path, *words)[1])["weight_bytes"]

    free, limited = places(), places("--max-memory", "0=1GB,cpu=2GB")
    assert limited == {"gpu": 0, "ram": 2 * GB, "disk": free["gpu"] - 2 * GB}
