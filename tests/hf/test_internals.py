"""The private names of other libraries that hf-mixq relies on. A bare `getattr` would miss their loss in silence."""

import math

import accelerate
import pytest
import transformers as tf
from torch import nn
from transformers import conversion_mapping
from transformers.core_model_loading import WeightConverter


@pytest.fixture(scope="module")
def moe(source):
    return tf.AutoModelForCausalLM.from_pretrained(source("mixtral"))


def test_a_loaded_model_records_its_conversions(moe):
    assert any(isinstance(step, WeightConverter) for step in moe._weight_conversions)


def test_the_table_of_conversions_can_be_rebuilt(moe):
    assert "mixtral" in conversion_mapping._checkpoint_conversion_mapping_cache
    assert "mixtral" in conversion_mapping._build_checkpoint_conversion_mapping()
    assert isinstance(conversion_mapping.USER_REGISTERED_MAPPINGS, set)


def test_a_model_lists_its_tied_and_optional_tensors(moe):
    assert "lm_head.weight" in moe._tied_weights_keys
    names = ("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected", "_keys_to_ignore_on_save")
    assert all(hasattr(moe, name) for name in (*names, "_hf_peft_config_loaded"))


def test_experts_have_their_gating_as_a_method(moe):
    assert callable(moe.model.layers[0].mlp.experts._apply_gate)


def test_a_module_marked_as_initialized_is_left_alone(source):
    model = tf.AutoModelForCausalLM.from_pretrained(source("llama"))
    model.lm_head = head = nn.Linear(4, 4)
    before, head._is_hf_initialized = head.weight.clone(), True
    model.initialize_weights()
    assert head.weight.equal(before)


def test_a_config_decodes_infinity(moe):
    assert moe.config._decode_special_floats({"most": {"__float__": "Infinity"}}) == {"most": math.inf}


def test_accelerate_keeps_its_hook_and_the_plain_forward_on_the_module():
    module = accelerate.cpu_offload(nn.Linear(4, 4), "cpu")
    hook = getattr(module._hf_hook, "hooks", [module._hf_hook])[-1]
    assert hook.weights_map["weight"].shape == (4, 4) and "_old_forward" in vars(module)


def test_from_pretrained_still_has_the_variables_that_tell_of_an_adapter():
    names = tf.PreTrainedModel.from_pretrained.__func__.__code__
    assert {"_adapter_model_path", "download_kwargs", "loading_info"} <= {*names.co_varnames, *names.co_cellvars}
