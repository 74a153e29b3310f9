"""Each private name and patch of another library that hf-mixq relies on. A bare `getattr` would miss its loss."""

import copy
import math
import os
from pathlib import Path
from types import MethodType

import accelerate
import gguf
import peft
import pytest
import torch
import transformers as tf
from torch import nn
from transformers import conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.quantizers import AutoHfQuantizer

import hf_mixq
from hf_mixq.api.config import MixedQuantConfig
from hf_mixq.hf import internals
from hf_mixq.hf.isolation import isolated
from hf_mixq.hf.model.materialize import Materializer
from hf_mixq.hf.versions import is_before
from tests.versions import needs


@pytest.fixture
def moe(source):
    return tf.AutoModelForCausalLM.from_pretrained(source("mixtral"))


def test_a_copy_has_every_member_and_no_hook():
    module = nn.Sequential(shared := nn.Linear(2, 2, bias=False), shared)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.register_forward_hook(print)
    twin = internals.copy_members(module, None, lambda _: torch.zeros(1), copy.deepcopy)
    assert len(twin) == 2 and twin.cache == 0 and "cache" not in twin.state_dict()
    assert internals.has_hooks(module) and not internals.has_hooks(twin)
    assert internals.own_parameters(shared).keys() == {"weight", "bias"}


def test_a_look_at_a_weight_shows():
    with internals.watching_weight(layer := nn.Linear(2, 2), lambda: seen.append(1)):
        seen = []
        assert layer.bias.dtype == layer.weight.dtype
    assert layer.weight.ndim == 2 and seen == [1]


def test_a_parents_conversion_reaches_the_child():
    class Watched(internals.Convertible):
        def converting(self):
            return pytest.fail("reached")

    with pytest.raises(pytest.fail.Exception, match="reached"):
        nn.Sequential(Watched()).half()


def test_what_is_computed_from_a_tagged_tensor_is_plain():
    assert type(torch.ones(2).as_subclass(internals.Tagged)[:1]) is torch.Tensor


def test_trees_are_flattened_and_rebuilt():
    leaves, layout = internals.tree_flatten({0: (1, 2)})
    assert internals.tree_unflatten(leaves[::-1], layout) == {0: (2, 1)}


def test_the_int4_kernel_multiplies():
    codes, affine = torch.randint(16, (64, 32), dtype=torch.int32), torch.tensor([1.0, 0]).expand(1, 64, 2)
    found = internals.int4_product(
        torch.eye(32).bfloat16(), internals.int4_layout(codes), 32, affine.bfloat16().contiguous()
    )
    assert found.T.equal(codes.bfloat16() - 8)


def test_a_fork_sees_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert isolated(lambda: (torch.cuda.is_available(), os.getpid() == PARENT), 60) == (False, False)


PARENT = os.getpid()


def test_accelerate_keeps_its_hook_and_a_wrapper_on_the_module():
    module = accelerate.cpu_offload(nn.Linear(4, 4), "cpu")
    hook = internals.offload_hook(module)
    assert getattr(hook, "hooks", [hook])[-1].weights_map["weight"].shape == (4, 4)
    assert "_old_forward" in vars(module)
    internals.drop_hook_wrapper(module)
    assert not any(map(callable, vars(module).values()))


def test_a_missing_file_is_no_error(source):
    assert internals.optional_file(source("llama"), "absent.json") is None


def test_a_config_decodes_infinity(moe):
    assert internals.config_from_json(moe.config, {"most": {"__float__": "Infinity"}}).most == math.inf


def test_a_model_lists_its_tied_and_optional_tensors(moe):
    internals.declare_ties(moe, {})
    assert internals.declared_ties(moe) == {}
    internals.declare_ties(moe, None)
    assert "lm_head.weight" in internals.declared_ties(moe)
    assert not any(internals.optional_keys(moe)) and not internals.has_adapter(moe)
    undo = internals.ignore_unexpected(moe, "x")
    assert "x" in moe._keys_to_ignore_on_load_unexpected
    undo()
    assert not moe._keys_to_ignore_on_load_unexpected


def test_a_module_marked_as_initialized_is_left_alone(moe):
    moe.lm_head = head = nn.Linear(4, 4)
    before = head.weight.clone()
    internals.skip_initialization(head)
    moe.initialize_weights()
    assert head.weight.equal(before)


def test_a_model_can_pose_as_custom_code(moe):
    for is_kept in (True, False):
        internals.keep_experts_apart(moe, is_kept)
        assert moe.model.is_custom_code() is is_kept


def test_experts_have_their_gating_as_a_method(moe):
    both = torch.randn(3, 8)
    assert internals.gating(moe.model.layers[0].mlp.experts)(both).equal(nn.functional.silu(both[:, :4]) * both[:, 4:])


def test_lost_conversions_are_restored(moe):
    assert any(isinstance(step, WeightConverter) for step in moe._weight_conversions)
    conversion_mapping.register_checkpoint_conversion_mapping("mixtral", [], overwrite=True)  # as auto-round does
    with internals.original_conversions() as were_lost:
        assert were_lost and conversion_mapping.get_checkpoint_conversion_mapping("mixtral")
    assert not conversion_mapping.get_checkpoint_conversion_mapping("mixtral")


def test_patches_of_a_models_code_are_undone(moe):
    code = tf.models.mixtral.modeling_mixtral
    with internals.unpatched_models():
        code.rotate_half = None
    assert callable(code.rotate_half)


def test_from_pretrained_still_has_the_variables_that_we_read():
    names = tf.PreTrainedModel.from_pretrained.__func__.__code__
    wanted = {"_adapter_model_path", "download_kwargs", "generation_config", "loading_info"}
    wanted |= set() if is_before("transformers", "5.27") else {"requested_revision"}
    assert wanted <= {*names.co_varnames, *names.co_cellvars}


def test_our_config_wins_over_a_stored_one():
    assert AutoHfQuantizer.merge_quantization_configs({"quant_method": "fp8"}, ours := MixedQuantConfig()) is ours


def test_the_gguf_reader_is_bounded():
    file = Path(__file__).parents[1] / "fixtures/0.3.0/model.gguf"
    with pytest.raises(ValueError, match="too many fields"):
        internals.bounded_reader(gguf.GGUFReader, 10)(file)


@needs("transformers", "5.27")
def test_a_working_copy_has_no_kernels_from_the_hub(source):
    """On a GPU, the rotary embedding becomes a kernel for inference, through which no gradient need flow."""
    model = tf.AutoModelForCausalLM.from_pretrained(source("llama"), dtype=torch.float32)
    (rotary,) = model.model.layers[0].self_attn._kernel_funcs.values()
    rotary.forward = MethodType(lambda *_: 1 / 0, rotary)
    ids = torch.tensor([[1, 2, 3]])
    with pytest.raises(ZeroDivisionError):
        model(ids)
    assert Materializer(torch.device("cpu"), torch.float32)(model)(ids).logits.isfinite().all()


@needs("transformers", "5.27")
def test_loading_fetches_no_kernels_from_the_hub(source, quantize, monkeypatch, tmp_path):
    """Offline on a GPU, Transformers raises where it would fetch one."""
    monkeypatch.setattr(tf.modeling_utils, "kernelize", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tf.AutoModelForCausalLM.from_pretrained(source("llama"))
    quantize("llama").save_pretrained(tmp_path)
    assert not hf_mixq.load(tmp_path).use_kernels


def test_a_private_name_that_goes_missing_fails_only_what_needs_it(quantize, monkeypatch, moe, tmp_path):
    monkeypatch.setattr(internals, "_CONVERSION_TABLES", ("_renamed",))
    monkeypatch.setattr(internals, "_ADAPTER_VARIABLE", "_renamed")
    monkeypatch.delattr(torch, "_weight_int4pack_mm_for_cpu")
    quantize("llama", rounding="rtn").save_pretrained(tmp_path)
    assert hf_mixq.load(tmp_path).config.quantization_config
    with pytest.raises(AttributeError, match="no int4 kernel"):
        internals.int4_layout(torch.zeros(64, 32, dtype=torch.int32))
    with pytest.raises(hf_mixq.MixqError, match=r"With Transformers 5.*can't split a Linear.*Upgrade"):
        internals.gating(nn.Linear(2, 2))


def test_an_adapter_that_we_cannot_see_is_refused_and_never_dropped(source, quantize, monkeypatch, tmp_path):
    base = tf.AutoModelForCausalLM.from_pretrained(source("llama"))
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "llama")
    monkeypatch.setattr(internals, "_ADAPTER_VARIABLE", "_renamed")
    with pytest.raises(hf_mixq.MixqError, match="can't merge an adapter"):
        quantize(tmp_path / "llama", rounding="rtn")
