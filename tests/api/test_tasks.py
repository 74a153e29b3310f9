"""Embedding, reranking and reward models."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from tokenizers import processors

import hf_mixq
from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.stages.evaluation.metrics import compare_embeddings, compare_scores
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:vllm loads no packed encoders")
ENCODER = {key: value for key, value in tiny.TEXT.items() if key != "num_key_value_heads"}
MODELS = {
    "bert": lambda: tf.BertModel(tf.BertConfig(**ENCODER)),
    "masked": lambda: tf.RobertaForMaskedLM(tf.RobertaConfig(**ENCODER)),
    "decoder": lambda: tf.Qwen3ForCausalLM(tf.Qwen3Config(**tiny.TEXT, head_dim=32)),
    "reranker": lambda: tf.BertForSequenceClassification(tf.BertConfig(**ENCODER, num_labels=1)),
    "reward": lambda: tf.LlamaForSequenceClassification(tf.LlamaConfig(**tiny.TEXT, num_labels=1)),
}
TEXTS = tiny.texts(20, seed=1)
PAIRS = [{"Query": first[:20], "Passage": second[:40]} for first, second in zip(TEXTS, TEXTS[::-1], strict=True)]


def build(kind, folder, pooling=None):
    torch.manual_seed(0)
    tiny.randomized(MODELS[kind]()).save_pretrained(folder)
    words = tiny.tokenizer()
    if kind == "reranker":
        marks = [("<s>", 1), ("</s>", 2)]
        words.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", marks
        )
        names = ["input_ids", "token_type_ids", "attention_mask"]
        words = tf.PreTrainedTokenizerFast(tokenizer_object=words.backend_tokenizer, model_input_names=names)
    words.save_pretrained(folder)
    if pooling:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": False, pooling: True}))
        (folder / "modules.json").write_text("[]")
    return folder


def run(cli, folder, rows, *options):
    (held_out := folder.parent / "held.json").write_text(json.dumps(rows))
    small = ["--num-samples", 24, "--seq-len", 200, "--eval-dataset", held_out, "--dtype", "float32", "--json"]
    status, printed, errors = cli("quantize", folder, "-o", folder.parent / "out", *small, *options)
    assert status == 0, errors
    return json.loads(printed)


@pytest.mark.parametrize(
    ("kind", "pooling", "pool"),
    [
        ("bert", "pooling_mode_cls_token", lambda states: states[0]),
        ("masked", None, lambda states: states.mean(0)),
        ("decoder", "pooling_mode_lasttoken", lambda states: states[-1]),
    ],
)
def test_the_reported_cosine_is_that_of_the_saved_model(cli, rehearsing, tmp_path, kind, pooling, pool):
    folder, words = build(kind, tmp_path / "model", pooling), tiny.tokenizer()
    summary = run(cli, folder, TEXTS)
    models = tf.AutoModel.from_pretrained(folder), hf_mixq.load(tmp_path / "out")
    inputs = [words(text, return_tensors="pt").input_ids for text in TEXTS]
    first, second = (torch.stack([pool(model(ids).last_hidden_state[0]) for ids in inputs]) for model in models)
    error = 1 - F.cosine_similarity(first.double(), second.double()).mean().item()
    assert 1 - summary["quality"]["mean_cosine_similarity"] == pytest.approx(error, rel=0.05)
    assert summary["bpw"] <= 4.5 and summary["tensors_quantized"] >= 12
    card = (tmp_path / "out/README.md").read_text()
    assert "nearest neighbours" in card and "model-written passages" in card and "KL" not in card
    assert (tmp_path / "out/1_Pooling/config.json").exists() == bool(pooling)
    status, printed, _ = cli("check", tmp_path / "out", "--json")
    assert status == 0 and len(json.loads(printed)["ran"]) == 2, printed
    again = cli("eval", tmp_path / "out", "--base", folder, "--eval-dataset", tmp_path / "held.json", "--json")
    assert 1 - json.loads(again[1])["mean_cosine_similarity"] == pytest.approx(error, rel=0.05)


@pytest.mark.parametrize("kind", ["reranker", "reward"])
def test_the_reported_scores_are_those_of_the_saved_model(cli, rehearsing, tmp_path, kind):
    folder = build(kind, tmp_path / "model")
    quality, words = run(cli, folder, PAIRS)["quality"], tf.AutoTokenizer.from_pretrained(folder)

    def inputs(query, passage):
        if kind == "reranker":
            return words(query, passage, return_tensors="pt")
        turns = [{"role": "user", "content": query}, {"role": "assistant", "content": passage}]
        return words.apply_chat_template(turns, return_tensors="pt")

    models = tf.AutoModelForSequenceClassification.from_pretrained(folder), hf_mixq.load(tmp_path / "out")
    scores = torch.tensor([[model(**inputs(*pair.values())).logits.item() for pair in PAIRS] for model in models])
    assert quality["mean_score_error"] == pytest.approx(scores.diff(dim=0).abs().mean().item(), rel=0.02)
    assert quality["score_pearson"] == pytest.approx(scores.corrcoef()[0, 1].item(), abs=1e-3)
    assert cli("check", tmp_path / "out")[0] == 0


def test_calibration_is_well_ahead_of_plain_rounding(tmp_path):
    folder, errors = build("bert", tmp_path / "model"), []
    text = {"dataset": tiny.texts(64), "num_samples": 64, "eval_dataset": TEXTS, "cache_dir": tmp_path}
    for options in ({}, {"rounding": "rtn", "bits": 4, "group_sizes": 64}):
        model = tf.AutoModel.from_pretrained(folder, quantization_config=MixedQuantConfig(4.3125, **text, **options))
        errors.append(1 - model.hf_quantizer.outcome.summary["quality"]["mean_cosine_similarity"])
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_kl": 0.1}, "max_kl needs a model that predicts tokens"),
        ({"sensitivity": "kl"}, "needs a model that predicts tokens"),
        ({"runtime": "vllm"}, 'no packed encoders; runtime="transformers" does'),
    ],
)
def test_what_has_no_meaning_for_them_is_refused(tmp_path, options, said):
    with pytest.raises(MixqError, match=said):
        config = MixedQuantConfig(cache_dir=tmp_path, **options)
        tf.AutoModel.from_pretrained(build("bert", tmp_path / "model"), quantization_config=config)


def test_the_figures_on_known_values():
    angles = torch.arange(10.0).double() ** 2 / 100
    vectors = torch.stack([angles.cos(), angles.sin()], 1)
    turned = compare_embeddings(vectors, torch.stack([(angles + 0.1).cos(), (angles + 0.1).sin()], 1))
    assert (turned["mean_cosine_similarity"], turned["neighbour_overlap"]) == (pytest.approx(0.995004), 1)
    assert compare_embeddings(vectors, vectors[torch.arange(10) * 3 % 10])["neighbour_overlap"] < 0.5
    assert compare_embeddings(vectors[:2], vectors[:2])["neighbour_overlap"] is None
    found = compare_scores(torch.tensor([[1.0], [2], [2], [9]]), torch.tensor([[1.0], [2], [3], [4]]))
    assert found["score_spearman"] == pytest.approx(0.9**0.5) and found["label_agreement"] is None
    assert compare_scores(torch.ones(1, 1), torch.ones(1, 1))["score_pearson"] is None


def test_a_model_without_a_head_takes_a_size_in_compressed_tensors(tmp_path):
    folder = build("reward", tmp_path / "model")
    config = MixedQuantConfig(target_size="1MB", format="compressed-tensors")
    assert hf_mixq.plan(folder, config=config, dry_run=True)["file_bytes"]["1.00MB"] <= 10**6
