"""A GGUF computes what the model computes, or is refused. None of this needs llama.cpp."""

import json
import re
import resource

import pytest
import transformers as tf

from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.api import pipeline
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.formats.gguf.settings import require_followed
from hf_mixq.spec import resolve
from tests import gguf_families, tiny
from tests.llama_cpp import tensors_of, write_gguf_model

Q8 = {"bits": "Q8_0", "rounding": "rtn"}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return min(folder.glob("*-mixq-*.gguf"))


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen2", {"rope_parameters": gguf_families.LLAMA3}, "llama3 rope"),
        ("qwen3", {"rope_parameters": gguf_families.YARN | {"beta_fast": 8}}, "beta_fast"),
        ("mixtral", {"sliding_window": 32}, "sliding_window=32"),
        ("gemma3", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar=7"),
    ],
)
def test_a_setting_that_llama_cpp_ignores_is_refused(quantize, family, settings, named):
    with pytest.raises(MixqError, match=f"llama.cpp doesn't follow .*{named}"):
        quantize(family, settings, **Q8)


@pytest.mark.parametrize("change", ["layer_types", "rope_theta"])
def test_olmo_3s_sliding_blocks_must_be_the_usual_ones(change):
    config = tf.Olmo3Config(max_position_embeddings=65536)
    require_followed(config, predicts_tokens=True)
    if change == "layer_types":
        config.layer_types = ["sliding_attention", "full_attention"] * (config.num_hidden_layers // 2)
    else:
        config.rope_parameters["sliding_attention"]["rope_theta"] = 100.0
    with pytest.raises(MixqError, match=change):
        require_followed(config, predicts_tokens=True)


def test_a_given_base_gets_the_models_epsilon(quantize, source, tmp_path):
    base = write_gguf_model(source("llama"), tmp_path / "float.gguf")
    file = saved(quantize("llama", {"rms_norm_eps": 0.25}, **Q8, base_gguf=base), tmp_path / "out")
    assert GgufModel.open(file).get("llama.attention.layer_norm_rms_epsilon") == 0.25


def test_the_cards_commands_stay_inside_a_window_that_llama_cpp_ignores(quantize, tmp_path):
    folder = tiny.build("mixtral", tmp_path / "mixtral", sliding_window=512, max_position_embeddings=8192)
    saved(quantize(folder, **Q8), tmp_path / "out")
    assert re.findall(r"(?: -c|num_ctx) (\d+)", (tmp_path / "out/README.md").read_text()) == ["512"] * 3
    with pytest.raises(MixqError, match="window"):
        quantize(folder, format="gguf", target_vram="1GB", context=4096)


def test_a_trained_head_that_the_converter_drops_is_refused(quantize, tmp_path):
    config = tf.Gemma2Config(**gguf_families.GEMMA3, query_pre_attn_scalar=32, tie_word_embeddings=False)
    with pytest.raises(MixqError, match=r"leaves lm_head.* out"):
        quantize(gguf_families.build("gemma2", tmp_path / "gemma2", lambda: config), **Q8)


def test_a_base_that_lacks_a_norm_is_refused(quantize, source, tmp_path):
    base = write_gguf_model(source("llama"), tmp_path / "float.gguf", edit=lambda held: held.pop("blk.1.ffn_norm"))
    with pytest.raises(MixqError, match=r"lacks|would not load"):
        quantize("llama", **Q8, base_gguf=base)


@pytest.mark.parametrize("lost", [slice(-90_000, None), slice(200_003, 230_000)])
def test_a_source_whose_download_left_zeros_is_refused(cli, source, tmp_path, lost):
    file = write_gguf_model(source("llama"), tmp_path / "float.gguf")
    data = bytearray(file.read_bytes())
    data[lost] = bytes(len(data[lost]))
    file.write_bytes(data)
    status, _, errors = cli("quantize", file, "--preset", "Q8_0", "-o", tmp_path / "out")
    assert (status, "zeros" in errors) == (1, True), errors


@pytest.mark.parametrize("rope", [LINEAR, gguf_families.LLAMA3])
def test_a_sources_rope_scaling_reaches_the_model_that_is_measured(quantize, cli, tmp_path, rope):
    config = tf.LlamaConfig(**gguf_families.TEXT, rope_parameters=rope)
    folder = gguf_families.build("mistral", tmp_path / "llama", lambda: config)
    file = saved(quantize(folder, **Q8, cache_dir=tmp_path / "cache"), tmp_path / "out")
    as_gguf = next((tmp_path / "cache/gguf").glob("*.gguf")).rename(tmp_path / "float.gguf")
    status, printed, errors = cli("eval", file, "--base", as_gguf, "--eval-samples", 2, "--json")
    assert status == 0, errors
    from_folder = json.loads(cli("eval", file, "--base", folder, "--eval-samples", 2, "--json")[1])
    assert json.loads(printed)["mean_kl_divergence"] == pytest.approx(from_folder["mean_kl_divergence"], rel=0.05)


def test_rows_that_vanish_are_still_packed(quantize, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(tiny.build("llama", tmp_path / "llama"))
    rows = model.model.layers[0].self_attn.q_proj.weight.data[16:48]
    rows.copy_(rows.sign() * 1.2e-37)
    model.save_pretrained(tmp_path / "llama")
    assert tensors_of(saved(quantize(tmp_path / "llama", **Q8), tmp_path / "out"))["blk.0.attn_q.weight"][0] == "Q8_0"


def test_the_preset_of_eight_bits_holds_nothing_narrower(quantize, tmp_path):
    file = saved(quantize("llama", preset="Q8_0"), tmp_path / "out")
    assert {kind for kind, _ in tensors_of(file).values()} == {"Q8_0", "F32"}


def test_a_split_file_stays_within_its_size(quantize, tmp_path):
    saved(quantize("llama", format="gguf", target_size=100_000, rounding="rtn"), tmp_path, max_shard_size=5000)
    assert sum(file.stat().st_size for file in tmp_path.glob("*.gguf")) <= 100_000


def test_a_packed_cache_is_refused_for_heads_that_it_cant_hold(quantize, tmp_path):
    with pytest.raises(MixqError, match="heads in multiples of 32"):
        quantize(
            tiny.build("llama", tmp_path / "llama", head_dim=80), format="gguf", target_vram="1GB", kv_cache="q8_0"
        )


def test_no_local_path_and_no_template_reach_what_is_published(quantize, own_source, tmp_path):
    paths = "license_link: /srv/secret/LICENSE\nbase_model: /srv/secret/stage1\ndatasets:\n- data/secret.jsonl"
    card = f"---\nlicense: mit\n{paths}\n---\n"
    template = "```\necho escaped\n" + tiny.TEMPLATE
    folder = tiny.add_files(own_source("llama"), {"README.md": card, "chat_template.jinja": template})
    file = saved(quantize(folder, **Q8), tmp_path / "out")
    assert not any(b"secret" in data.lower() for data in tiny.contents(tmp_path / "out").values())
    assert GgufModel.open(file).get("general.license") == "mit"
    commands = re.findall(r"^```sh\n(.*?)^```$", (tmp_path / "out/README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert commands and "escaped" not in "".join(commands)


def test_a_full_disk_is_not_blamed_on_the_converter(quantize, source, tmp_path):
    source("llama")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(MixqError, match="disk or the memory may be full"):
            quantize("llama", **Q8, cache_dir=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("options", "kind", "may_overflow"),
    [
        ({"preset": "Q8_0"}, "Q8_0", False),
        ({"bits": "q8_0"}, "Q8_0", False),
        ({"bits": "Q5_0", "rounding": "rtn"}, "Q5_0", True),
    ],
)
@pytest.mark.parametrize("dataset", [None, tiny.texts()], ids=["no text", "a dataset"])
def test_one_type_rounded_to_nearest_runs_text_only_if_it_may_overflow(
    quantize, monkeypatch, tmp_path, options, kind, may_overflow, dataset
):
    real, measured = pipeline.ranges_alone, []
    monkeypatch.setattr(pipeline, "ranges_alone", lambda *given: measured.append(real(*given)) or measured[0])
    monkeypatch.setattr(pipeline, "gather_samples", lambda *_: pytest.fail("It calibrates."))
    file = saved(quantize("mixtral", dataset=dataset, **options), tmp_path / "out")
    assert any(measured) == may_overflow
    assert {stored for stored, _ in tensors_of(file).values()} == {kind, "F32"}


@pytest.mark.parametrize("more", [{"rounding": "gptq"}, {"effort": "best"}, {"overrides": {"down_proj": "Q4_0"}}])
def test_q8_0_is_calibrated_where_more_is_asked_for(more):
    assert resolve(MixedQuantConfig(preset="Q8_0", **more)).rounding.method == "gptq"


def test_a_dry_run_counts_calibration_unless_all_sizes_are_q8_0(source, cli):
    def figures(presets):
        return json.loads(cli("quantize", source("llama"), "--preset", presets, "-o", "out", "--dry-run", "--json")[1])

    alone, family = figures("Q8_0"), figures("Q8_0,Q4_0")
    assert alone["least_calibration_tokens"] == 0 and "writing text" not in alone["seconds"]
    assert family["calibration_tokens"] == figures("Q4_0")["calibration_tokens"] > alone["calibration_tokens"]
