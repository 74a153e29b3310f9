import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import Trainer, TrainingArguments

import hf_mixq
from hf_mixq.hf.nn import moe

IDS = torch.arange(5, 45)[None]


@pytest.fixture
def packed(quantize, tmp_path):
    def save(family, **options):
        quantize(family, **options).save_pretrained(tmp_path / "packed")
        return tmp_path / "packed"

    return save


@pytest.mark.parametrize(
    ("family", "targets", "runtime"),
    [
        ("llama", "all-linear", "vllm"),
        ("llama_tied", None, "hf-mixq"),
        ("gpt2", None, "vllm"),
        ("qwen3_moe", ["q_proj", "v_proj"], "vllm"),
        ("qwen3_moe", "all-linear", "vllm"),
        ("mixtral", ["q_proj", "up_proj", "gate_proj", "down_proj"], "vllm"),
    ],
)
def test_trainer_lowers_the_loss_and_the_adapter_reloads(packed, tmp_path, family, targets, runtime):
    folder = packed(family, runtime=runtime)
    model = get_peft_model(hf_mixq.load(folder), LoraConfig(target_modules=targets, task_type="CAUSAL_LM"))
    before = model(IDS, labels=IDS).loss.item()
    small = {"max_steps": 6, "learning_rate": 0.01, "save_steps": 6, "report_to": [], "use_cpu": True}
    arguments = TrainingArguments(tmp_path / "run", gradient_checkpointing=True, disable_tqdm=True, **small)
    Trainer(model, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}]).train()
    with torch.no_grad():
        after = model.eval()(IDS, labels=IDS)
        assert after.loss < before - 0.05
        again = PeftModel.from_pretrained(hf_mixq.load(folder), tmp_path / "run/checkpoint-6")
        torch.testing.assert_close(again(IDS).logits, after.logits)


def test_gradients_are_those_of_the_float_model_but_no_weight_is_kept_for_them(packed):
    folder, found = packed("llama"), []
    for model in (hf_mixq.load(folder), hf_mixq.load(folder).dequantize()):
        torch.manual_seed(0)
        model, kept = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda one, kept=kept: kept.append(one) or one, lambda one: one):
            model(IDS, labels=IDS).loss.backward()
        weights = sum(sorted(one.shape) == [64, 128] for one in kept)
        found.append((weights, [one.grad for one in model.parameters() if one.requires_grad]))
    assert found[0][0] == 0 < found[1][0]
    torch.testing.assert_close(found[0][1], found[1][1])


def test_merging_into_packed_layers_names_the_way_out(packed):
    model = get_peft_model(hf_mixq.load(packed("llama")), LoraConfig())
    with pytest.raises(hf_mixq.MixqError, match=r"dequantize\(\)"):
        model.merge_and_unload()


def test_the_grouped_product_of_packed_experts_has_the_gradient_of_the_single_ones(packed):
    experts = hf_mixq.load(packed("gpt_oss", runtime="transformers")).model.layers[0].mlp.experts
    layers, rows = [experts[index].up_proj for index in range(2)], torch.randn(8, 64, requires_grad=True)
    together = moe._grouped(layers, rows, torch.tensor([3, 8], dtype=torch.int32))
    apart = torch.cat([layers[0](rows[:3]), layers[1](rows[3:])])
    torch.testing.assert_close(together, apart)
    torch.testing.assert_close(*(torch.autograd.grad(outputs.square().sum(), rows) for outputs in (together, apart)))
