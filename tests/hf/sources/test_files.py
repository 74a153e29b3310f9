"""Each source gives what the equivalent float model gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hf_mixq import MixqError
from hf_mixq.hf.sources.loading import open_source
from tests import tiny

BLOCK = [48, 40]  # it divides no side of a tiny layer
FP8 = {
    "block": ({"quant_method": "fp8", "weight_block_size": BLOCK, "activation_scheme": "dynamic"}, "_scale_inv"),
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale"),
    "channel": (
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}},
        },
        "_scale",
    ),
}


def rewritten(source, folder, tensors, quantization=None):
    shutil.copytree(source, folder)
    save_file({key: one.contiguous() for key, one in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def fp8_pair(source, tmp_path, kind):
    """An FP8 checkpoint, and the float one with its values."""
    (settings, suffix), coded = FP8[kind], load_file(source / "model.safetensors")
    plain = dict(coded)
    for key in [
        key for key in coded if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight", "head.weight"))
    ]:
        rows, columns = coded[key].shape
        high, wide = {"block": BLOCK, "tensor": (rows, columns), "channel": (1, columns)}[kind]
        scales = 0.002 + 0.002 * torch.rand(-(-rows // high), -(-columns // wide))
        full = torch.kron(scales, torch.ones(high, wide))[:rows, :columns]
        coded[key] = (coded[key] / full).to(torch.float8_e4m3fn)
        coded[key + suffix] = scales.squeeze() if kind == "tensor" else scales
        if kind == "tensor":
            coded[key.replace("weight", "input_scale")] = torch.tensor(1.0)
        plain[key] = (coded[key].float() * full).bfloat16()
    return rewritten(source, tmp_path / "coded", coded, settings), rewritten(source, tmp_path / "plain", plain)


def mxfp4_pair(source, tmp_path):
    coded = load_file(source / "model.safetensors")
    plain = dict(coded)
    for key in [key for key in coded if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, inputs, outputs = coded.pop(key).shape
        coded[f"{key}_blocks"] = blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        coded[f"{key}_scales"] = scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        plain[key] = convert_moe_packed_tensors(blocks, scales)
    return rewritten(source, tmp_path / "coded", coded, {"quant_method": "mxfp4"}), rewritten(
        source, tmp_path / "plain", plain
    )


def pickled(source, folder, shards):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors, places = load_file(source / "model.safetensors"), {}
    for shard in range(shards):
        name = "pytorch_model.bin" if shards == 1 else f"pytorch_model-{shard + 1:05}-of-{shards:05}.bin"
        torch.save(own := dict(list(tensors.items())[shard::shards]), folder / name)
        places |= dict.fromkeys(own, name)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


@pytest.fixture
def assert_same(quantize, tmp_path):
    def compare(first, second, load=None, **options):
        for name, folder in (("first", first), ("second", second)):
            model = quantize(folder, load=load if name == "first" else None, **options)
            model(torch.arange(5, 9)[None])
            model.save_pretrained(tmp_path / name)
        for file in ("model.safetensors", "config.json"):
            assert (tmp_path / "first" / file).read_bytes() == (tmp_path / "second" / file).read_bytes()
        return tmp_path / "first"

    return compare


@pytest.mark.parametrize(
    ("family", "kind"), [("qwen2", "tensor"), ("llama", "channel"), ("deepseek_v3", "block"), ("mixtral", "block")]
)
def test_fp8(source, assert_same, tmp_path, family, kind):
    saved = assert_same(*fp8_pair(source(family), tmp_path, kind), evaluate=True, modules_to_not_convert=["0.*.o_proj"])
    assert "against the dequantized FP8 source" in (saved / "README.md").read_text()


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.filterwarnings("ignore:vllm loads no")
def test_mxfp4(source, assert_same, tmp_path, offloaded):
    load = {"device_map": "auto", "max_memory": {"cpu": 1}, "offload_folder": tmp_path / "offload"} if offloaded else {}
    assert_same(*mxfp4_pair(source("gpt_oss"), tmp_path), load, bits=[2, 3, 4])  # it gets no wider type
    assert not list(tmp_path.glob("offload/*experts*proj.dat"))


def test_decoded_weights_are_never_held(source, tmp_path):
    coded, plain = fp8_pair(source("qwen3_moe"), tmp_path, "block")
    model, found = open_source(str(coded))
    assert all(one.is_meta for name, one in model.named_parameters() if "proj" in name)
    ids = torch.arange(5, 45)[None]
    assert model(ids).logits.equal(AutoModelForCausalLM.from_pretrained(plain)(ids).logits)
    assert sum(one.source_bytes for one in found.tensors.values()) < (coded / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("family", "shards"), [("llama_tied", 1), ("mixtral", 3)])
def test_pickled_weights(source, assert_same, tmp_path, family, shards):
    assert_same(pickled(source(family), tmp_path / "bin", shards), source(family))


def test_the_commands_take_them_too(source, cli, tmp_path):
    (tmp_path / "text.json").write_text(json.dumps(tiny.texts()))
    small = ["--dataset", tmp_path / "text.json", "--num-samples", 4, "--seq-len", 32, "--json"]
    for folder in (fp8_pair(source("llama"), tmp_path, "block")[0], pickled(source("llama"), tmp_path / "bin", 2)):
        status, printed, errors = cli("quantize", folder, "-o", tmp_path / "out", "--overwrite", *small)
        assert status == 0, errors
        again = json.loads(cli("eval", tmp_path / "out", "--base", folder, "--json")[1])
        assert again["mean_kl_divergence"] == pytest.approx(
            json.loads(printed)["quality"]["mean_kl_divergence"], rel=0.01
        )
        assert cli("plan", folder, "--dry-run")[0] == 0


@pytest.mark.parametrize("kind", ["fp8", "bin"])
def test_a_truncated_shard_is_named(source, quantize, cli, tmp_path, kind):
    folder = (
        pickled(source("llama"), tmp_path / "bin", 2)
        if kind == "bin"
        else fp8_pair(source("llama"), tmp_path, "block")[0]
    )
    shard = max(folder.glob("*.bin" if kind == "bin" else "*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-999])
    with pytest.raises(MixqError, match=f"{shard.name} is missing or damaged"):
        quantize(folder)
    assert f"{shard.name} is missing or damaged" in cli("quantize", folder, "-o", tmp_path / "out")[2]


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize(("damage", "said"), [("remove", "lacks the scale"), ("cut", "doesn't fit")])
def test_a_missing_or_misshapen_scale_is_named(source, quantize, tmp_path, family, damage, said):
    folder, _ = (
        fp8_pair(source(family), tmp_path, "block") if family == "llama" else mxfp4_pair(source(family), tmp_path)
    )
    tensors = {key: one.clone() for key, one in load_file(folder / "model.safetensors").items()}
    key = max(key for key in tensors if "down_proj" in key and "scale" in key)
    scales = tensors.pop(key)
    save_file(tensors | ({key: scales[:, 1:].contiguous()} if damage == "cut" else {}), folder / "model.safetensors")
    with pytest.raises(MixqError, match=said) as caught:
        quantize(folder)
    assert key in str(caught.value)


class Payload:
    def __reduce__(self):
        return (pytest.fail, ("code in a pickled file ran",))


def test_pickled_code_is_refused_unrun(source, quantize, tmp_path):
    folder = pickled(source("llama"), tmp_path / "bin", 1)
    torch.save({"weight": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(MixqError, match="could run code"):
        quantize(folder)


@pytest.mark.parametrize("method", ["awq", "bitsandbytes", "compressed-tensors"])
def test_other_quantized_sources_are_refused(source, quantize, tmp_path, method):
    integers = {"quant_method": method, "config_groups": {"0": {"weights": {"type": "int", "num_bits": 8}}}}
    folder = rewritten(source("llama"), tmp_path / "coded", load_file(source("llama") / "model.safetensors"), integers)
    with pytest.raises(MixqError, match=rf"already quantized \({method}\)"):
        quantize(folder)
