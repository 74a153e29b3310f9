"""Checkpoints in the newest vLLM's model classes and loaders, up to what each rank would hand its kernels."""

import functools
import re

import pytest
import torch
from safetensors.torch import save_file

import hf_mixq
from hf_mixq import MixedQuantConfig
from hf_mixq.formats import check, open_checkpoint
from hf_mixq.formats.compressed_tensors.runtimes import PACK_TOWERS
from hf_mixq.spec.names import TENSOR_CORE_TYPES
from tests import mtp, shapes, tiny, towers
from tests.vllm.ranks import A100, B200, H100, float_twin

pytestmark = pytest.mark.vllm

AUTO_ROUND, GPTQ, COMPRESSED = FORMATS = ("auto-round", "gptq", "compressed-tensors")
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPE |= {"head_dim": 32, "num_hidden_layers": 3}
PARTS = ("layers.0.self_attn", "layers.1.self_attn", "layers.2.self_attn", "layers.0.{}", "layers.1.{}", "layers.2.{}")
WIDTHS = {
    AUTO_ROUND: ("2:32", "5:128", "4:64", "3:64", "8:32", "6:32"),
    GPTQ: ("4:32", "8:128", "4:64", "8:32", "8:32", "8:32"),
    COMPRESSED: ("3:32:asym", "7:128", "4:64:asym", "5:64:asym", "8:32", "4:32:asym"),
}
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def pack(quantize, tmp_path):
    def run(family, shape, **options):
        source = tiny.build(family, tmp_path / family, torch.float16, **shape)
        quantize(source, **{"rounding": "rtn", "target_bpw": 16} | options).save_pretrained(tmp_path / "packed")
        return tmp_path / "packed"

    return run


@pytest.fixture
def compare(load, tmp_path_factory):
    """compare(folder, ranks): each rank, and the names of its weights that are not its share of ours."""
    twin = functools.cache(lambda folder: float_twin(folder, tmp_path_factory.mktemp("twin") / "float"))

    def run(folder, ranks, **options):
        found, wanted = load(folder, ranks, **options), load(twin(folder), ranks, **options)
        assert all(rank.kernels for rank in found)
        # In two of the formats, vLLM gives every rank the whole of this narrow layer of Qwen3.5.
        narrow = [name for name in wanted[0].weights if name.endswith(".in_proj_ba.weight")]
        if unsplit := [name for name in narrow if len(found[0].weights[name]) > len(wanted[0].weights[name])]:
            (whole,) = load(twin(folder), 1)
            for rank in wanted:
                rank.weights.update({name: whole.weights[name] for name in unsplit})
        return found, [rank.differences(other) for rank, other in zip(found, wanted, strict=True)]

    return run


@pytest.fixture(scope="module")
def with_mtp(quantize, tmp_path_factory):
    return mtp.checkpoints(quantize, tmp_path_factory.mktemp("mtp"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "mixtral"])
def test_every_rank_gets_its_share_of_our_weights(pack, compare, family, format):
    has_experts = family in ("qwen3_moe", "mixtral")
    shape = SHAPE | {"moe_intermediate_size": 128, "layer_types": ["full_attention"] * 3}
    names = [part.format("*.experts" if has_experts else "mlp") for part in PARTS]
    overrides = dict(zip(names, WIDTHS[format], strict=True)) | {"lm_head": "8:64"}
    folder = pack(family, shape, format=format, overrides=overrides, tensor_parallel=2)
    assert check(folder).faults == []
    for ranks in (1, 2):
        found, wrong = compare(folder, ranks)
        assert wrong == [[]] * ranks
        assert all(len(rank.kernels) == 3 * 4 + 1 for rank in found)  # four matrices a block, and the head


def test_the_shares_are_slices_of_the_model_that_hf_mixq_runs(pack, load):
    """The other tests leave the slicing to vLLM's loader of float weights."""
    folder = pack("qwen3", {}, bits=3, tensor_parallel=2)
    mlp = hf_mixq.load(folder, dtype=torch.float32).get_submodule("model.layers.0.mlp")
    with torch.no_grad():
        gate, up = (layer(torch.eye(64)).T.chunk(2) for layer in (mlp.gate_proj, mlp.up_proj))
        down = mlp.down_proj(torch.eye(128)).T.chunk(2, dim=1)
    for index, rank in enumerate(load(folder, 2)):
        torch.testing.assert_close(rank.weights[f"{DOWN}.weight"], down[index].half())
        fused = rank.weights["model.layers.0.mlp.gate_up_proj.weight"]
        torch.testing.assert_close(fused, torch.cat([gate[index], up[index]]).half())


@pytest.mark.parametrize("format", FORMATS)
def test_eight_ranks_with_narrow_experts_and_a_head_of_40_rows_each(pack, compare, format):
    shape = SHAPE | {"num_experts": 8, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    folder = pack("qwen3_moe", shape, format=format, bits=4, overrides={"lm_head": "4:64"}, tensor_parallel=8)
    found, wrong = compare(folder, 8)
    assert wrong == [[]] * 8
    assert all(len(rank.kernels) == 5 and len(rank.weights["lm_head.weight"]) == 40 for rank in found)


@pytest.mark.parametrize("bits", [3, 4])
def test_a_group_that_straddles_two_ranks_is_noticed(pack, compare, bits):
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    shape |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    folder = pack("qwen3", shape, bits=bits, group_sizes=128, tensor_parallel=1)
    assert compare(folder, 1)[1] == [[]]
    assert compare(folder, 2)[1] == [[f"{DOWN}.weight"]] * 2  # vLLM itself raises no error
    assert check(folder, tensor_parallel=2).faults == [
        f"{DOWN}: its 384 inputs, split 2 ways, do not fill groups of 128"
    ]


@pytest.mark.parametrize(("bits", "is_sound"), [(3, False), (4, True)])
def test_check_knows_which_zero_points_survive_a_split(pack, compare, bits, is_sound):
    shape = {"head_dim": 16, "num_attention_heads": 8, "num_key_value_heads": 2}
    options = {"overrides": {"[qkv]_proj": f"{bits}:32:asym"}, "bits": 4, "group_sizes": 32, "tensor_parallel": 1}
    folder = pack("qwen3", shape, format=COMPRESSED, **options)
    assert (compare(folder, 2)[1] == [[], []]) == is_sound
    assert (check(folder, tensor_parallel=2).faults == []) == is_sound


def test_a_weight_that_is_left_unloaded_is_noticed(pack, load, tmp_path):
    folder = pack("qwen3", {}, bits=4)
    (wanted,) = load(float_twin(folder, tmp_path / "twin"), 1)
    tensors = {key: one.read() for key, one in open_checkpoint(folder).tensors.items() if key != f"{DOWN}.scales"}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert load(folder, 1)[0].differences(wanted) == [f"{DOWN}.weight"]


def test_an_h100_takes_machete_for_wide_groups_and_humming_for_the_rest(pack, compare):
    overrides = {"layers.0.self_attn": "4:32", "layers.1.self_attn": "4:128", "experts": "4:64"}
    folder = pack("qwen3_moe", SHAPE | {"num_hidden_layers": 2}, overrides=overrides, tensor_parallel=1)
    (rank,), wrong = compare(folder, 1, capability=H100)
    assert wrong == [[]]
    assert len(rank.kernels) == 8
    for name, kernel in rank.kernels.items():
        assert kernel == ("Machete" if ".1.self_attn." in name else "Humming")


MIXED = {
    "layers.0.self_attn": "nvfp4",
    "layers.0.mlp": "fp8",
    "layers.1.self_attn": "fp8_block",
    "layers.1.mlp": "nvfp4",
}
MIXED |= {"layers.2.self_attn": "4:64", "layers.2.mlp": "w8a8"}


@pytest.mark.parametrize("kind", [*TENSOR_CORE_TYPES, "mixed", "cache"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fp8_and_fp4_reach_every_rank_of_every_generation_with_their_scales(pack, load, tmp_path, family, kind):
    shape = SHAPE | {"head_dim": 128, "num_attention_heads": 2, "moe_intermediate_size": 256}
    pins = {name.replace(".mlp", ".mlp" if family == "llama" else ".*.experts"): pin for name, pin in MIXED.items()}
    options = {"mixed": {"overrides": pins}, "cache": {"bits": "fp8", "kv_cache": "fp8"}}.get(kind, {"bits": kind})
    folder = pack(family, shape | {"num_hidden_layers": 3 if kind == "mixed" else 1}, **options, tensor_parallel=2)
    stored, twin = open_checkpoint(folder).tensors, float_twin(folder, tmp_path / "twin")
    scales = {
        key: one.read() for key, one in stored.items() if key.endswith(("input_global_scale", "k_scale", "v_scale"))
    }
    for ranks in (1, 2):
        wanted = load(twin, ranks)
        for capability in (A100, H100, B200)[kind == "cache" :]:  # an A100 needs FlashInfer for that
            for rank, other in zip(load(folder, ranks, capability), wanted, strict=True):
                assert (rank.differences(other), len(rank.kernels) % 4) == ([], 0)
                for key, scale in scales.items():
                    name = re.sub(r"\.[qkv]_proj", ".qkv_proj", re.sub(r"mlp\.(gate|up)_proj", "mlp.gate_up_proj", key))
                    name = re.sub(r"\.\d+\.(gate|up)_proj\.", ".w13_", re.sub(r"\.\d+\.down_proj\.", ".w2_", name))
                    pattern = re.escape(name).replace(r"\.w", r"(\.\w+)?\.w").replace(r"attn\.", r"attn\.(attn\.)?")
                    (found,) = (one for own, one in rank.scales.items() if re.fullmatch(pattern, own))
                    assert (found == scale).all(), key


@pytest.mark.parametrize("route", mtp.ROUTES, ids=" to ".join)
@pytest.mark.parametrize("family", mtp.FAMILIES)
def test_mtp_blocks_arrive_unchanged(with_mtp, compare, family, route):
    folder, added = with_mtp(family, route)
    for ranks in (1, 2) if len(route) == 1 else (1,):
        found, wrong = compare(folder, ranks, mtp=True)
        assert wrong == [[]] * ranks
        (source,) = (tensor for key, tensor in added.items() if key.endswith(".o_proj.weight"))
        (name,) = (key for key in found[0].weights if key.startswith("draft.") and key.endswith(".o_proj.weight"))
        assert torch.cat([rank.weights[name] for rank in found], dim=1).equal(source)
    stored = open_checkpoint(folder).tensors
    assert all(stored[key].read().equal(tensor) for key, tensor in added.items())


@pytest.mark.parametrize("family", shapes.SHAPES)
def test_the_cache_is_that_of_vllms_own_spec(load, tmp_path, family):
    folder = shapes.write_config(family, tmp_path / family)
    packed = None if family == "deepseek_v3" else "fp8"  # which is refused for MLA
    for context, ranks, cache in ((4096, 1, None), (32768, 1, None), (32768, 2, packed)):
        config = MixedQuantConfig(context=context, tensor_parallel=ranks, kv_cache=cache)
        with pytest.warns(UserWarning, match="headers"):
            ours = hf_mixq.plan(folder, config=config, dry_run=True)["kv_cache_bytes"]["4.5"]
        assert ours == load(folder, ranks, H100, context=context, cache=cache or "auto")[0].cache_bytes, (
            context,
            ranks,
        )


def sized(quantize, source, folder, share, **options):
    """As compressed-tensors, at `share` of the way from the smallest size to the largest."""
    options |= {"format": COMPRESSED, "rounding": "rtn", "tensor_parallel": 2}
    least, most = hf_mixq.plan(source, sizes="1GB", config=MixedQuantConfig(**options), dry_run=True)[
        "file_bytes_range"
    ]
    quantize(source, target_size=int(least + share * (most - least)), **options).save_pretrained(folder)
    return open_checkpoint(folder).model.schemes


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "gemma4"])
def test_an_untied_table_arrives_packed_on_both_sides(quantize, compare, tmp_path, family):
    shape = {
        "vocab_size": 4096,
        "vocab_size_per_layer_input": 4096,
        "tie_word_embeddings": True,
        "num_key_value_heads": 2,
    }
    source = tiny.build(family, tmp_path / family, torch.float16, **shape, hidden_size=128)
    schemes = sized(quantize, source, tmp_path / "packed", 0)
    assert {"lm_head", "model.embed_tokens"} <= schemes.keys()
    assert ("model.embed_tokens_per_layer" in schemes) == (family == "gemma4")
    for ranks in (1, 2):
        assert compare(tmp_path / "packed", ranks)[1] == [[]] * ranks


@pytest.mark.parametrize("family", PACK_TOWERS)
def test_towers_arrive_packed(quantize, compare, tmp_path, family):
    source = towers.build(family, tmp_path / f"{family}_vision")
    schemes = sized(quantize, source, tmp_path / "packed", 0.05)
    assert {scheme.bits for name, scheme in schemes.items() if "vis" in name} == {8}
    for ranks in (1, 2):
        found, wrong = compare(tmp_path / "packed", ranks)
        assert (wrong, any("vis" in name for name in found[0].kernels)) == ([[]] * ranks, True)


@pytest.mark.parametrize("family", mtp.FAMILIES)
def test_under_a_size_mtp_blocks_arrive_at_eight_bits(quantize, compare, tmp_path, family):
    added = mtp.build(family, tmp_path / family)
    schemes = sized(quantize, tmp_path / family, tmp_path / "packed", 0.05, bits=[4, 8])
    (name,) = (key.removesuffix(".weight") for key in added if key.endswith(".o_proj.weight"))
    assert schemes[name].bits == 8
    assert compare(tmp_path / "packed", 1, mtp=True)[1] == [[]]
