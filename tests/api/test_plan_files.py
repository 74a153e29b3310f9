import json

import pytest
import torch
from safetensors.torch import load_file

import hf_mixq
from hf_mixq import MixqError
from hf_mixq.api.plan_files import load_map

PARTS = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
LAYERS = [f"model.layers.{block}.{part}" for block in range(2) for part in PARTS]
Q, K, V, OUT, GATE, UP, DOWN = LAYERS[:7]

pytestmark = pytest.mark.filterwarnings("ignore:.*layers of the plan were changed")


def optiq(group_size=32, **widths):
    layers = dict.fromkeys(LAYERS, 4) | widths
    return {"per_layer": {name: {"bits": bits, "group_size": group_size} for name, bits in layers.items()}}


def dynquant(**maps):
    bodies = {label: {"bits": widths} for label, widths in maps.items()}
    return {"schema": "dynquant_allocation_v1", "group_size": 64, "maps": bodies}


def auto_round(**extra):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": True, "extra_config": extra}


@pytest.fixture
def write(tmp_path):
    def run(document):
        (tmp_path / "map.json").write_text(json.dumps(document))
        return str(tmp_path / "map.json")

    return run


@pytest.fixture
def apply(quantize, tmp_path):
    """apply(plan): the map in the saved checkpoint, which is tmp_path / "out"."""

    def run(plan, family="llama", **options):
        quantize(family, plan=plan, rounding="rtn", **options).save_pretrained(tmp_path / "out", overwrite=True)
        [saved] = json.loads((tmp_path / "out" / "allocation.json").read_text())["maps"].values()
        return saved

    return run


def widths(saved):
    return {name: scheme["bits"] for name, scheme in saved["per_layer"].items()}


def test_our_own_map_gives_the_same_weights_again_and_can_be_edited(quantize, apply, write, tmp_path):
    quantize("llama", target_bpw=4.2, rounding="rtn").save_pretrained(tmp_path / "first")
    document = json.loads((tmp_path / "first" / "allocation.json").read_text())
    layers = document["maps"]["4.2"]["per_layer"]
    assert apply(tmp_path / "first")["per_layer"] == layers
    first, again = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "out"))
    assert first.keys() == again.keys() and all(first[key].equal(again[key]) for key in first)

    layers |= {DOWN: "8:32", OUT: {"bits": 16}}
    saved = apply(write(document))
    assert saved["per_layer"] == layers | {DOWN: {"bits": 8, "group_size": 32, "sym": True}}
    assert saved["changes"] == []
    layers[DOWN] = {"bits": 4, "groupsize": 32}
    with pytest.raises(MixqError, match="Did you mean 'group_size'"):
        apply(write(document))


def test_a_label_picks_one_of_several_maps(apply, write):
    path = write(dynquant(**{"3.00": dict.fromkeys(LAYERS, 3), "4.00GB": dict.fromkeys(LAYERS, 8)}))
    assert apply(f"{path}:3")["histogram"] == {"3": 14}
    assert load_map(f"{path}:4GB").label == "4.00GB"
    with pytest.raises(MixqError, match=r"several maps: 3.00, 4.00GB. Pick one, as in .*map.json:3.00"):
        load_map(path)
    with pytest.raises(MixqError, match=r"no map '5'. Its maps are 3.00, 4.00GB"):
        load_map(f"{path}:5")


def test_fused_siblings_are_raised_and_listed_with_their_cost(apply, write):
    path = write(optiq(**{V: 8, UP: 8}))
    loose = apply(path, runtime="transformers")
    assert (widths(loose), loose["changes"]) == (dict.fromkeys(LAYERS, 4) | {V: 8, UP: 8}, [])
    with pytest.warns(UserWarning, match=r"3 layers of the plan were changed to suit vllm, for \+7392 bytes"):
        tied = apply(path)
    assert widths(tied) == dict.fromkeys(LAYERS, 4) | dict.fromkeys((Q, K, V, GATE, UP), 8)
    # Four more bits for each of a row's 64 weights and 2 zero points.
    change = {"from": "4-bit g32", "to": "8-bit g32", "reason": "fused with a wider layer"}
    assert tied["changes"] == [
        {"name": name, **change, "added_bytes": rows * 33} for name, rows in ((Q, 64), (K, 32), (GATE, 128))
    ]
    assert tied["nbytes"] - loose["nbytes"] == 7392


def test_a_width_that_the_runtime_lacks_is_raised(apply, write):
    saved = apply(write(optiq(**{DOWN: 3, OUT: 5})), runtime="vllm-marlin")
    assert [(change["name"], change["to"], change["reason"]) for change in saved["changes"]] == [
        (OUT, "8-bit g32", "vllm-marlin runs no 5-bit layers"),
        (DOWN, "4-bit g32", "vllm-marlin runs no 3-bit layers"),
    ]


def test_an_auto_round_config_applies_with_its_default_and_patterns(apply, write):
    extra = {OUT: {"bits": 16, "data_type": "fp"}, DOWN: {"group_size": 32}, r".*\.1\.mlp.*": {"bits": 8}}
    saved = apply(write({"model_type": "llama", "quantization_config": auto_round(**extra)}))
    assert widths(saved) == dict.fromkeys(LAYERS, 4) | {OUT: 16} | dict.fromkeys(LAYERS[-3:], 8)
    assert [saved["per_layer"][name]["group_size"] for name in (DOWN, UP)] == [32, 64]


def test_hard_floors_hold(apply, write):
    saved = apply(write(auto_round()), "deepseek_v3", runtime="transformers", modules_to_not_convert="experts")
    raised = {change["name"]: change["to"][:5] for change in saved["changes"] if change["reason"] == "hard floor"}
    names = [
        f"model.layers.{block}.self_attn.{part}" for block in (0, 1) for part in ("q_a_proj", "kv_a_proj_with_mqa")
    ]
    assert (raised, saved["violations"]) == (dict.fromkeys(names, "8-bit"), [])


def test_a_dynquant_map_applies_unchanged_in_the_native_format(apply, write, tmp_path):
    asked = dict.fromkeys(LAYERS, 3) | {Q: 2, V: 8, "model.embed_tokens": 2, "lm_head": 8}
    spelt = {name.replace("model.", "model.language_model."): bits for name, bits in asked.items()}
    path = write(dynquant(only=spelt))
    saved = apply(path, runtime="hf-mixq")
    assert (widths(saved), saved["changes"]) == (asked, [])
    assert load_file(next((tmp_path / "out").glob("*.safetensors")))["lm_head.qweight"].numel() == 320 * 64 // 4
    [embedding] = [change for change in apply(path)["changes"] if change["name"] == "model.embed_tokens"]
    assert (embedding["to"], embedding["reason"]) == ("float", "vllm loads no packed embedding")


@pytest.mark.parametrize("runtime", ["hf-mixq", "transformers"])
def test_groups_that_we_would_not_choose_load_again(quantize, write, tmp_path, runtime):
    model = quantize("llama", plan=write(optiq(group_size=16)), rounding="rtn", runtime=runtime)
    model.save_pretrained(tmp_path / "out")
    ids = torch.arange(8)[None]
    torch.testing.assert_close(
        hf_mixq.load(tmp_path / "out")(ids).logits.float(), model(ids).logits.float(), atol=0.05, rtol=0
    )


def test_one_entry_can_stand_for_all_experts(apply, write):
    asked = {name: 4 for name in LAYERS if "self_attn" in name}
    for block in (0, 1):
        asked |= {
            f"model.layers.{block}.mlp.experts.{part}": bits for part, bits in (("gate_up_proj", 3), ("down_proj", 2))
        }
    assert apply(write(dynquant(only=asked)), "qwen3_moe", runtime="hf-mixq")["histogram"] == {"2": 8, "3": 16, "4": 8}


def test_a_map_for_another_model_shows_the_names_that_differ(apply, write):
    document = optiq(**{"model.layers.2.mlp.up_proj": 4})
    del document["per_layer"][DOWN]
    with pytest.raises(MixqError) as refusal:
        apply(write(document))
    assert f"Only in the map: model.layers.2.mlp.up_proj. Only in the model: {DOWN}." in str(refusal.value)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (optiq(**{f"{Q}.weight": 8}), "one layer, with different schemes"),
        (optiq(**{f"{Q} ": 8}), "stands twice"),
        (optiq(**{Q: 4.5}), f"{Q}: 4.5 is not a width"),
        (optiq(**dict.fromkeys(LAYERS, 16)), "leaves every layer float"),
        (auto_round(**{"(": {"bits": 8}}), "no regular expression"),
        ({"schema": "hf_mixq_allocation_v2"}, "upgrade hf-mixq"),
        ({"model_type": "llama"}, "is no bit map"),
    ],
)
def test_a_faulty_map_is_refused(apply, write, document, message):
    with pytest.raises(MixqError, match=message):
        apply(write(document))
