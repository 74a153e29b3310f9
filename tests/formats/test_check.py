"""`hf-mixq check` on sound checkpoints, and on copies damaged in each way that a loader would accept or trip over."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoRoundConfig

import hf_mixq
from hf_mixq.api.export import export
from hf_mixq.formats import check
from hf_mixq.hf.internals import original_conversions, unpatched_models
from hf_mixq.quant.types.bitstream import BitPacking
from hf_mixq.quant.types.integer import Integer
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

BLOCK = "model.layers.0"
Q, OUT, DOWN = f"{BLOCK}.self_attn.q_proj", f"{BLOCK}.self_attn.o_proj", f"{BLOCK}.mlp.down_proj"
EXPERTS = f"{BLOCK}.mlp.experts"
FLOAT_LAYER = "model.layers.1.mlp.down_proj"
KINDS = {
    "dense": ("llama", {"overrides": {f"{BLOCK}.self_attn": "8:64"}, "modules_to_not_convert": FLOAT_LAYER}),
    "head": ("llama", {"overrides": {"lm_head": "8:32"}}),
    "moe": ("qwen3_moe", {"overrides": {EXPERTS: "8:64"}}),
    "float_experts": ("qwen3_moe", {"modules_to_not_convert": "experts"}),
    "even_moe": ("qwen3_moe", {}),
    "asymmetric": ("llama", {"runtime": "transformers", "overrides": {"down_proj": "4:32:asym"}}),
    "native": ("llama_tied", {"runtime": "hf-mixq", "overrides": {"embed_tokens": "4:32"}}),
}


@torch.no_grad()
def logits(model):
    return torch.nn.Module.float(model)(torch.arange(5, 45)[None]).logits  # half precision would hide small faults


@functools.cache
def our_logits(folder):
    return logits(hf_mixq.load(folder, dtype=torch.float32))


class Copy:
    """A checkpoint to damage."""

    def __init__(self, original, folder):
        self.folder = shutil.copytree(original, folder)
        self.meant = original  # the checkpoint whose logits are the right ones
        self.config = json.loads((folder / "config.json").read_text())
        self.quantization = self.config["quantization_config"]
        self.extra = self.quantization.get("extra_config")
        (self.file,) = folder.glob("*.safetensors")
        self.tensors = {key: tensor.clone() for key, tensor in load_file(self.file).items()}

    def save(self):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, self.file)
        return self.folder

    def faults(self, runtime=None, ways=None):
        return check(self.save(), runtime, ways).faults

    def stock_faults(self):
        """The faults for Transformers. There must be none exactly if `from_pretrained` gives the right logits."""
        faults = self.faults("transformers")
        options = {"quantization_config": AutoRoundConfig()} if self.quantization["quant_method"] == "gptq" else {}
        try:
            with original_conversions(), unpatched_models():
                found = logits(AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float16, **options))
        except Exception:
            if not faults:
                raise
            return faults
        meant = our_logits(self.meant)
        error = float((found - meant).norm() / meant.norm())
        assert (error < 0.01) == (not faults), f"the logits are off by {error:.1%}, and the faults are {faults}"
        return faults

    def drop(self, prefix):
        self.tensors = {key: tensor for key, tensor in self.tensors.items() if not key.startswith(prefix)}

    def unlist(self, name):
        """Removes a layer's entry, and the copy for `AutoModel`, which auto-round would match as a pattern."""
        del self.extra[name], self.extra[name.removeprefix("model.")]

    def repack(self, name, scheme, rows, columns):
        """Stores a layer in another scheme, soundly, and says so in the config."""
        self.drop(f"{name}.")
        for part, (shape, dtype) in BitPacking(zero_offset=1).shapes(scheme, rows, columns).items():
            self.tensors[f"{name}.{part}"] = torch.ones(shape, dtype=dtype)
        self.tensors[f"{name}.qweight"].random_(-(2**31), 2**31, generator=torch.Generator().manual_seed(0))
        self.tensors[f"{name}.scales"] /= 2 ** (scheme.bits + 2)
        self.meant = self.folder
        zeros = self.tensors[f"{name}.qzeros"]
        zeros.fill_({2: 0x55555555, 4: 0x77777777, 8: 0x7F7F7F7F}[scheme.bits])
        if self.extra is None:
            self.quantization["dynamic"] = {f"+:{name}": scheme.to_json(), **self.quantization["dynamic"]}
        else:
            self.extra[name] = scheme.to_json()


@pytest.fixture(scope="module")
def sound(quantize, tmp_path_factory):
    @functools.cache
    def build(kind):
        folder = tmp_path_factory.mktemp("sound") / kind
        if kind.startswith("gptq_"):
            export(build(kind.removeprefix("gptq_")), folder, "gptq")
        else:
            family, options = KINDS.get(kind, (kind, {}))
            quantize(family, target_bpw=9, bits=4, group_sizes=32, rounding="rtn", **options).save_pretrained(folder)
        return folder

    return build


@pytest.fixture
def copy(sound, tmp_path):
    return lambda kind: Copy(sound(kind), tmp_path / kind)


def blames(faults, name, why):
    return any(fault.startswith(f"{name}: ") and why in fault for fault in faults)


@pytest.mark.parametrize("kind", ["dense", "head", "moe", "gptq_dense", "gptq_head", "gptq_even_moe"])
def test_a_sound_checkpoint_passes_and_loads(copy, kind):
    assert copy(kind).stock_faults() == []


@pytest.mark.parametrize("family", ["llama_tied", "gpt2", "mixtral", "granitemoe", "gemma4", "qwen3_5_moe_vision"])
def test_other_families_pass_until_a_layer_is_lost(copy, family):
    damaged = copy(family)
    assert damaged.faults() == []
    damaged.drop(max(key for key in damaged.tensors if key.endswith(".qweight")))
    (fault,) = damaged.faults()
    assert fault.endswith("it is missing from the weight files")


def test_the_command_gives_its_verdict_as_status_text_and_json(cli, copy):
    damaged = copy("dense")
    status, out, _ = cli("check", damaged.folder, "--no-run")
    assert (status, out.splitlines()[0]) == (0, "It will load in vllm with tensor parallelism 1.")
    status, out, _ = cli("check", damaged.folder, "--runtime", "vllm-cpu")
    assert status == 1
    assert f"{Q}: vllm-cpu runs no 8-bit layers" in out
    damaged.drop("model.norm")
    status, out, _ = cli("check", damaged.save(), "--json")
    assert (status, json.loads(out)["loads"]) == (1, False)
    assert json.loads(out)["faults"] == ["model.norm.weight: it is missing from the weight files"]


def test_an_entry_without_bits(copy):
    damaged = copy("dense")
    del damaged.extra[DOWN]["bits"]
    assert damaged.faults() == [f"{DOWN}: its extra_config entry has no bits"]


def test_an_entry_under_a_short_name(copy):
    damaged = copy("dense")
    damaged.extra["o_proj"] = damaged.extra.pop(OUT)
    assert blames(damaged.faults(), OUT, "4-bit g32 needs [8, 64]")


def test_entries_may_be_patterns(copy):
    patterned = copy("dense")
    patterned.extra[r".*layers\.0\.self_attn\.o_proj"] = patterned.extra.pop(OUT)
    assert patterned.stock_faults() == []


@pytest.mark.parametrize(("kind", "name"), [("dense", FLOAT_LAYER), ("moe", f"{BLOCK}.mlp.gate")])
def test_a_float_layer_that_is_not_listed(copy, kind, name):
    damaged = copy(kind)
    damaged.unlist(name)
    assert blames(damaged.stock_faults(), name, "doesn't list it with 16 bits")


def test_a_shared_expert_gate_that_is_not_listed(copy):
    damaged = copy("qwen3_5_moe_vision")
    for name in [name for name in damaged.extra if name.endswith("0.mlp.shared_expert_gate")]:
        del damaged.extra[name]
    assert blames(damaged.faults(), "model.language_model.layers.0.mlp.shared_expert_gate", "16 bits")


def test_a_packed_layer_that_the_config_makes_float(copy):
    damaged = copy("dense")
    damaged.extra[DOWN] = {"bits": 16}
    assert blames(damaged.stock_faults(), DOWN, "the config makes it float")


def test_blocks_under_another_name(copy):
    damaged = copy("dense")
    damaged.quantization["block_name_to_quantize"] = "model.language_model.layers"
    damaged.unlist(DOWN)
    assert blames(damaged.stock_faults(), DOWN, "block_name_to_quantize")


@pytest.mark.parametrize(
    ("part", "change", "why"),
    [
        ("qweight", lambda tensor: tensor.T.contiguous(), "its qweight is [64, 16]"),
        ("qweight", torch.Tensor.float, "of torch.float32"),
        ("scales", torch.Tensor.int, "of torch.int32"),
        ("scales", lambda tensor: tensor / 0, "not finite"),
        ("scales", None, "scales are missing"),
        ("qzeros", None, "its qzeros is missing"),
        ("qzeros", lambda tensor: tensor + 0x11111111, "don't all hold 7"),
        ("g_idx", lambda _: torch.arange(128, dtype=torch.int32) % 4, "reorders the groups"),
        ("weight", lambda _: torch.ones(64, 128), "beside the packed one"),
    ],
)
def test_a_damaged_part(copy, part, change, why):
    damaged = copy("dense")
    before = damaged.tensors.pop(f"{DOWN}.{part}", None)
    if change:
        damaged.tensors[f"{DOWN}.{part}"] = change(before)
    (fault,) = damaged.faults()
    assert blames([fault], DOWN, why)


def test_what_other_tools_write_is_accepted(copy):
    foreign = copy("dense")
    foreign.tensors[f"{DOWN}.g_idx"] = torch.arange(128, dtype=torch.int32) // 32
    foreign.tensors[f"{DOWN}.scales"] = -foreign.tensors[f"{DOWN}.scales"].bfloat16()
    foreign.tensors["mtp.fc.weight"] = torch.ones(64, 64)
    foreign.quantization |= {"iters": 200, "block_name_to_quantize": ["model.layers"]}
    del foreign.quantization["hf_mixq"]
    assert foreign.faults() == []


@pytest.mark.parametrize(
    ("kind", "lost", "named"),
    [
        ("dense", f"{DOWN}.", DOWN),
        ("dense", f"{BLOCK}.input_layernorm", f"{BLOCK}.input_layernorm"),
        ("dense", "lm_head", "lm_head"),
        ("llama_tied", "model.embed_tokens", "model.embed_tokens"),
        ("moe", f"{EXPERTS}.3.up_proj", f"{EXPERTS}.3.up_proj"),
    ],
)
def test_a_missing_tensor(copy, kind, lost, named):
    damaged = copy(kind)
    damaged.drop(lost)
    (fault,) = damaged.faults()
    assert fault.startswith(named)
    assert fault.endswith("missing from the weight files")


def test_a_float_tensor_of_the_wrong_shape(copy):
    damaged = copy("llama_tied")
    damaged.config["vocab_size"] = 384
    assert damaged.faults() == ["model.embed_tokens.weight: it is [320, 64], but config.json makes it [384, 64]"]


def test_a_packed_head_that_is_tied(copy):
    damaged = copy("head")
    damaged.config["tie_word_embeddings"] = True
    assert blames(damaged.faults(), "lm_head", "tie_word_embeddings is on")


def test_a_packed_embedding(copy):
    damaged = copy("dense")
    damaged.repack("model.embed_tokens", Integer(4, 32), tiny.VOCABULARY, 64)
    assert damaged.stock_faults() == ["model.embed_tokens: transformers loads no packed embedding"]


def test_a_packed_router(copy):
    damaged = copy("moe")
    damaged.repack(f"{BLOCK}.mlp.gate", Integer(4, 32), 4, 64)
    assert damaged.stock_faults() == [f"{BLOCK}.mlp.gate: routers must stay float"]


def test_asymmetric_layers_load_only_in_transformers_and_in_their_own_packing(copy):
    asymmetric = copy("asymmetric")
    assert asymmetric.stock_faults() == []
    assert blames(asymmetric.faults("vllm"), DOWN, "needs symmetric layers")
    assert blames(asymmetric.faults("vllm"), "config.json", "vLLM needs packing_format")
    asymmetric.quantization["packing_format"] = "auto_round:auto_gptq"
    assert blames(asymmetric.stock_faults(), DOWN, 'need packing_format "auto_round"')


def test_the_native_format_loads_only_in_hf_mixq(sound):
    assert check(sound("native")).faults == []
    assert blames(check(sound("native"), "transformers").faults, "config.json", "only loads with hf-mixq")


def test_an_unknown_method(copy):
    damaged = copy("dense")
    damaged.quantization["quant_method"] = "mixq"
    assert blames(damaged.stock_faults(), "config.json", "its quant_method is 'mixq'")


@pytest.mark.parametrize(
    ("name", "scheme", "shape", "runtime", "blamed", "why"),
    [
        (Q, Integer(4, 64), (64, 64), "vllm", f"{BLOCK}.self_attn.qkv_proj", "differ: 4-bit g64, 8-bit g64"),
        (f"{BLOCK}.mlp.up_proj", Integer(4, 64), (128, 64), "vllm", f"{BLOCK}.mlp.gate_up_proj", "differ"),
        (DOWN, Integer(2, 32), (64, 128), "vllm-marlin", DOWN, "runs no 2-bit layers"),
        (DOWN, Integer(4, 16), (64, 128), "vllm", DOWN, "groups of 32, 64 or 128"),
    ],
)
def test_schemes_that_only_transformers_loads(copy, name, scheme, shape, runtime, blamed, why):
    changed = copy("dense")
    changed.repack(name, scheme, *shape)
    assert changed.stock_faults() == []
    assert blames(changed.faults(runtime), blamed, why)


def test_groups_that_do_not_divide_the_inputs(copy):
    damaged = copy("dense")
    damaged.extra[OUT]["group_size"] = 128
    assert blames(damaged.stock_faults(), OUT, "64 inputs are not a multiple of the group size, 128")


def test_one_expert_in_another_scheme(copy):
    changed = copy("moe")
    changed.repack(f"{EXPERTS}.2.down_proj", Integer(4, 64), 64, 64)
    assert changed.stock_faults() == []
    assert blames(changed.faults("vllm"), EXPERTS, "they differ")


def test_experts_without_their_parent_key(copy):
    damaged = copy("moe")
    del damaged.extra[EXPERTS]
    assert damaged.stock_faults() == []
    assert blames(damaged.faults("vllm"), EXPERTS, "finds 4-bit g32, but they are 8-bit g64")


def test_the_cpu_runs_no_packed_experts(sound):
    assert blames(check(sound("even_moe"), "vllm-cpu").faults, f"{EXPERTS}.0.up_proj", "no quantized experts")


def test_fused_float_experts(copy):
    damaged = copy("moe")
    damaged.drop(EXPERTS)
    damaged.tensors[f"{EXPERTS}.gate_up_proj"] = torch.ones(4, 128, 64)
    damaged.tensors[f"{EXPERTS}.down_proj"] = torch.ones(4, 64, 64)
    assert blames(damaged.stock_faults(), f"{EXPERTS}.gate_up_proj", "load as NaN")


def test_mixtral_s_own_expert_names_load_only_in_vllm(copy):
    renamed = copy("mixtral")
    for ours, theirs in {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
        renamed.tensors = {key.replace(ours, theirs): tensor for key, tensor in renamed.tensors.items()}
    assert renamed.faults("vllm") == []
    assert blames(renamed.stock_faults(), f"{BLOCK}.block_sparse_moe.experts.0.w1", "not w1, w3 and w2")


@pytest.mark.parametrize("key", ["sym", "desc_act"])
def test_gptq_without_a_required_key(copy, key):
    damaged = copy("gptq_dense")
    del damaged.quantization[key]
    assert damaged.faults() == [f"config.json: the gptq format needs `{key}`"]


def test_gptq_with_desc_act(copy):
    damaged = copy("gptq_dense")
    damaged.quantization["desc_act"] = True
    assert damaged.faults() == ["config.json: vLLM refuses desc_act"]


def test_gptq_rules_that_miss_the_fused_name(copy):
    damaged = copy("gptq_dense")
    damaged.quantization["dynamic"] = {
        rule.replace("|qkv_proj", ""): entry for rule, entry in damaged.quantization["dynamic"].items()
    }
    assert damaged.stock_faults() == []
    assert blames(damaged.faults(), f"{BLOCK}.self_attn.qkv_proj", "finds 4-bit g32")


def test_the_first_gptq_rule_wins(copy):
    damaged = copy("gptq_dense")
    damaged.quantization["dynamic"][f"-:{OUT}"] = {}
    assert damaged.faults() == []
    damaged.quantization["dynamic"] = {f"-:{OUT}": {}} | damaged.quantization["dynamic"]
    assert blames(damaged.faults(), OUT, "the config makes it float")


def test_gptq_at_two_bits(copy):
    damaged = copy("gptq_dense")
    damaged.repack(DOWN, Integer(2, 32), 64, 128)
    assert damaged.faults("vllm") == [f"{DOWN}: vLLM runs the GPTQ format at 4 and 8 bits only"]


def test_gptq_with_a_default_that_vllm_refuses(copy):
    damaged = copy("gptq_dense")
    damaged.quantization |= {"bits": 3, "dynamic": {**damaged.quantization["dynamic"], "+:.*": {"bits": 4}}}
    assert damaged.stock_faults() == []
    assert blames(damaged.faults("vllm"), "config.json", "4- or 8-bit default")


def test_a_gptq_head_without_its_flag(copy):
    damaged = copy("gptq_head")
    damaged.quantization["lm_head"] = False
    assert blames(damaged.faults(), "lm_head", "`lm_head` is not true")


def test_gptq_experts_that_marlin_does_not_run_must_have_the_default_scheme(copy):
    damaged = copy("gptq_even_moe")
    damaged.quantization |= {"bits": 8, "dynamic": {**damaged.quantization["dynamic"], "+:.*": {"bits": 4}}}
    assert blames(damaged.faults(), EXPERTS, "ignores `dynamic`")
    assert "ROCm" in check(damaged.folder).notes[-1]


def test_tensor_parallel_splits(sound):
    assert blames(check(sound("moe"), tensor_parallel=2).faults, f"{EXPERTS}.0.down_proj", "split 2 ways")
    assert blames(check(sound("dense"), tensor_parallel=3).faults, "config.json", "2 attention heads can't be split")
    assert check(sound("dense"), "transformers", 3).faults == []


def test_the_split_defaults_to_the_one_it_was_made_for(copy):
    claimed = copy("dense")
    claimed.quantization["hf_mixq"]["tensor_parallel"] = 2
    assert len(claimed.faults()) == 1
    assert claimed.faults(ways=1) == []


def test_an_unknown_architecture_is_checked_as_far_as_its_files_go(copy):
    unknown = copy("dense")
    unknown.config["model_type"] = "not_invented_yet"
    verdict = check(unknown.save())
    assert verdict.faults == []
    assert "missing tensors were not looked for" in verdict.notes[0]
    del unknown.extra[FLOAT_LAYER]
    assert blames(unknown.faults(), FLOAT_LAYER, "16 bits")


def only_error(result):
    status, out, err = result
    assert (status, out) == (1, "")
    (line,) = err.splitlines()
    assert line.startswith("hf-mixq: error: ")
    return line


@pytest.mark.parametrize(
    ("section", "change", "why"),
    [
        ("config", {"quantization_config": None}, "is not quantized"),
        ("config", {"quantization_config": [4]}, "is not quantized"),
        ("config", {"text_config": "llama"}, '"text_config" is not an object'),
        ("config", {"model_type": ["llama"]}, 'has no "model_type"'),
        ("config", {"num_attention_heads": "two"}, "describes no model"),
        ("config", {"num_attention_heads": 0}, "describes no model"),
        ("config", {"intermediate_size": -1}, "describes no model"),
        ("config", {"num_hidden_layers": 10**9}, "names 1000000000 blocks"),
        ("quantization", {"extra_config": [1]}, '"extra_config" in quantization_config is not an object'),
        ("quantization", {"bits": "four"}, "'four' is not a width"),
        ("quantization", {"block_name_to_quantize": 5}, "block_name_to_quantize is 5"),
        ("quantization", {"hf_mixq": {"runtime": "ollama"}}, "'ollama' is not one of"),
        ("quantization", {"hf_mixq": {"tensor_parallel": "2"}}, "must be a whole number"),
        ("extra", {DOWN: 4}, f'{DOWN}\' in "extra_config" is not an object'),
        ("extra", {DOWN: {"bits": 9}}, "9 is not a width"),
        ("extra", {DOWN: {"bits": 4, "group_size": [32]}}, "is not a group size"),
        ("extra", {DOWN: {"bits": 4, "sym": "yes"}}, "Use true or false"),
        ("extra", {"layers.(": {"bits": 4}}, "is no regular expression"),
    ],
)
def test_a_malformed_config_gets_one_clear_error(cli, copy, section, change, why):
    damaged = copy("dense")
    getattr(damaged, section).update(change)
    assert why in only_error(cli("check", damaged.save()))


@pytest.mark.parametrize(
    ("file", "content", "why"),
    [
        ("config.json", None, "it has no config.json"),
        ("config.json", b'{"model_type": ', "config.json"),
        ("config.json", b"[]", "config.json"),
        ("model.safetensors", None, "no safetensors weights"),
        ("model.safetensors", b"version https://git-lfs", "missing or damaged"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "lost.safetensors"}}', "lost.safetensors is missing"),
    ],
)
def test_an_unreadable_file_gets_one_clear_error(cli, copy, file, content, why):
    path = copy("dense").folder / file
    path.unlink() if content is None else path.write_bytes(content)
    assert why in only_error(cli("check", path.parent))


def test_a_missing_fused_entry_is_a_fault_for_sglang_only(copy):
    older = copy("dense")
    del older.extra[fused := f"{BLOCK}.self_attn.qkv_proj"]
    assert older.stock_faults() == older.faults("vllm") == []
    assert blames(older.faults("sglang"), fused, "SGLang looks this name up and finds 4-bit g32")


def test_a_fused_entry_wins_over_its_parts(copy):
    damaged = copy("dense")
    damaged.extra[fused := f"{BLOCK}.self_attn.qkv_proj"] = Integer(4, 32).to_json()
    assert blames(damaged.faults("vllm"), fused, "looks this name up")


def test_blocks_past_the_configs_depth(copy):
    damaged = copy("dense")
    damaged.config["num_hidden_layers"] = 1
    assert blames(damaged.faults(), "model.layers.1.mlp.up_proj", "has no such layer")


def test_a_default_group_size_of_zero(copy):
    damaged = copy("dense")
    damaged.quantization["group_size"] = 0
    assert blames(damaged.faults(), "config.json", "group_size is 0")


def test_a_shard_without_its_index(copy):
    damaged = copy("dense")
    damaged.file = damaged.file.rename(damaged.folder / "model-00001-of-00001.safetensors")
    assert blames(damaged.faults(), "model.safetensors.index.json", "missing")


def test_a_float_expert_of_another_shape(copy):
    damaged = copy("float_experts")
    key = f"{EXPERTS}.1.up_proj.weight"
    damaged.tensors[key] = damaged.tensors[key][:32]
    assert blames(damaged.faults(), key, "config.json makes it [64, 64]")
