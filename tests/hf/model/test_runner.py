import os

import pytest
import torch
import transformers as tf
from transformers import AutoModelForCausalLM

from hf_mixq import MixqError
from hf_mixq.hf.model import activation_cache, staging
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.runnable import require_replay
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.model.tracing import trace_stages
from tests import tiny

IDS = torch.arange(5, 53).view(2, 24)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def runner_for(source, family):
    model = tiny.auto_class(family).from_pretrained(source(family), dtype=torch.float32)
    return Runner(model, find_structure(model), ActivationCache())


@pytest.mark.parametrize(("kept", "is_final"), [(1000, False), (0, False), (0, True)])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_replay_in_stages_equals_the_plain_forward_pass(source, monkeypatch, family, kept, is_final):
    monkeypatch.setattr(staging, "KEPT_TOKENS", kept)
    runner = runner_for(source, family)
    with runner.shell() as shell:
        plain = shell.enter([IDS])
        staged = plain.fork()
        for index in range(runner.structure.depth):
            block = runner.open(index)
            stages, seen = trace_stages(block, index, staged), set()
            stepped = staging.StagedBlock(block, index, staged, stages, [IDS.numel()])
            for stage in stages:
                stepped.reach(stage, 0, is_final)
                seen.update(stage.names)
            stepped.finish()
            plain.advance(block, index)
            wanted = {
                layer.expert_group or layer.name for layer in runner.structure.by_block[index] if layer.role != "router"
            }
            assert {runner.structure.local_name(name) for name in wanted} <= seen
        assert staged.hidden[0].get().equal(plain.hidden[0].get())
        logits = shell.logits(plain.hidden[0].get().flatten(0, 1))
    torch.testing.assert_close(logits, runner.model(input_ids=IDS).logits.flatten(0, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "multipliers"),
    [("llama", [1, 1]), ("gpt2", [1, 1]), ("granitemoe", [0.22, 0.22]), ("gemma3", [1, 1]), ("gpt_neox", [])],
)
def test_tracing_finds_the_layers_that_add_into_the_residual_stream(source, family, multipliers):
    runner = runner_for(source, family)
    with runner.shell() as shell:
        stages = trace_stages(runner.open(0), 0, shell.enter([IDS]))
    assert [stage.multiplier for stage in stages if stage.residual is not None] == pytest.approx(multipliers, rel=1e-3)
    norms = ["post_attention_layernorm", "post_feedforward_layernorm"] if family == "gemma3" else []
    assert [stage.norm for stage in stages if stage.norm] == norms


@pytest.mark.parametrize(
    ("family", "resumes"),
    [
        ("llama", "post_attention_layernorm"),
        ("mixtral", "post_attention_layernorm"),
        ("gemma3", "pre_feedforward_layernorm"),
        ("gpt_neox", None),
    ],
)
def test_a_block_resumes_after_its_attention_unless_that_runs_beside_the_mlp(source, family, resumes):
    runner = runner_for(source, family)
    for parameter in (block := runner.open(0)).parameters():
        parameter.mul_(1e-6 if parameter.ndim == 2 else 1)
    with runner.shell() as shell:
        assert next(stage for stage in trace_stages(block, 0, shell.enter([IDS])) if stage.closes).resumes == resumes


def test_a_model_that_works_between_its_blocks_is_refused(source):
    class Meddling(tf.LlamaModel):
        def forward(self, input_ids, **_):
            hidden = self.embed_tokens(input_ids)
            angles = self.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
            for block in self.layers:
                hidden = block(hidden.flip(-1), position_embeddings=angles)
            return tf.modeling_outputs.BaseModelOutputWithPast(last_hidden_state=self.norm(hidden))

    runner = runner_for(source, "llama")
    runner.model.model.__class__ = Meddling
    with pytest.raises(MixqError, match="can't be run one at a time"):
        require_replay(runner, IDS[:1])


def test_missing_blocks_head_or_unusual_experts_are_named():
    with pytest.raises(MixqError, match="no decoder blocks"):
        find_structure(tf.LlamaForCausalLM(tf.LlamaConfig(**tiny.TEXT | {"num_hidden_layers": 0})))
    with pytest.raises(MixqError, match=r"LlamaForTokenClassification.*Load it with"):
        find_structure(tf.LlamaForTokenClassification(tf.LlamaConfig(**tiny.TEXT)))
    unusual = tf.MixtralForCausalLM(tiny.CONFIGS["mixtral"]())
    unusual.model.layers[0].mlp.experts.gains = torch.nn.Parameter(torch.ones(4))
    with pytest.raises(MixqError, match="holds experts in a layout"):
        find_structure(unusual)


def test_activations_spill_past_the_limit_and_reuse_their_room(monkeypatch, tmp_path):
    monkeypatch.setattr(activation_cache, "free_bytes", lambda _: 400)
    store, tensors = ActivationCache(tmp_path), [torch.full((4, 10), n, dtype=torch.bfloat16) for n in range(3)]
    for _ in range(3):
        held = None
        held = [store.put(tensor) for tensor in tensors]
        assert all(one.get().equal(tensor) for one, tensor in zip(held, tensors, strict=True))
    assert store._file.seek(0, os.SEEK_END) == 160
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_generating_never_multiplies_the_head_as_a_batch(source, family):
    # A batched product may copy the head for each prompt.
    runner = runner_for(source, family)
    with runner.shell() as shell, torch.profiler.profile(record_shapes=True) as profile:
        shape = list(shell.head.weight.T.shape)
        shell.generate(IDS.tolist(), 2, lambda _, logits: logits.argmax(-1))
    shapes = [event.input_shapes[1] for event in profile.events() if event.name in ("aten::mm", "aten::bmm")]
    assert shape in shapes
    assert [len(IDS), *shape] not in shapes


def test_a_towers_blocks_are_listed_after_the_language_models(source):
    text, tower = runner_for(source, "gemma3_vision").structure.block_lists
    assert text == "model.language_model.layers"
    assert tower.endswith("encoder.layers")


def test_batches_of_one_length_hold_their_rotary_tables_once(source):
    with runner_for(source, "llama").shell() as shell:
        stream = shell.enter([IDS[:1], IDS[1:], IDS[:1, :9]])
    first, second, short = (calls[-1].kwargs["position_embeddings"][0] for calls in stream.calls)
    assert first is second
    assert short.shape[1] == 9


def test_the_heap_is_trimmed_as_activations_replace_each_other(monkeypatch):
    trims, store = [], ActivationCache()
    monkeypatch.setattr(activation_cache, "_TRIM_BYTES", 1000)
    monkeypatch.setattr(activation_cache, "trim_heap", lambda real=activation_cache.trim_heap: trims.append(real()))
    assert [int(store.put(torch.full((100,), number)).get()[0]) for number in range(6)] == list(range(6))
    assert len(trims) == 3


@pytest.mark.parametrize(("family", "is_relative"), [("llama", False), ("gpt_neox", False), ("gemma3", True)])
def test_a_block_that_normalizes_its_branches_is_told_apart(source, family, is_relative):
    model = AutoModelForCausalLM.from_pretrained(source(family))
    runner = Runner(model, find_structure(model), ActivationCache())
    with torch.no_grad(), runner.shell() as shell:
        stages = trace_stages(runner.open(0), 0, shell.enter([torch.arange(5, 45)[None]]))
    assert {stage.is_relative for stage in stages} == {is_relative}


@pytest.mark.parametrize("family", ["gemma3n", "gemma4"])
def test_blocks_on_other_devices_still_share_keys_and_values(source, family):
    runner = runner_for(source, family)
    runner.devices[1:] = [torch.device("cpu", 0)] * (runner.structure.depth - 1)
    assert runner.devices[1] != runner.device
    with runner.shell() as shell:
        logits = shell.forward(IDS, lambda index, *call: shell.run_block(runner.open(index), index, *call))
    torch.testing.assert_close(logits, runner.model(input_ids=IDS).logits, atol=1e-4, rtol=1e-4)
