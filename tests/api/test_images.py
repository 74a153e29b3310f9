"""Vision-language models calibrate and are evaluated on images."""

import base64
import io
import json

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

import hf_mixq
from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.hf.data.sample import extras_of
from hf_mixq.hf.data.tokenize import stacked
from tests import tiny
from tests.first_stages import Stages
from tests.quality import kl

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{% endfor %}"
)


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (28, 28, 3), dtype=np.uint8))


def png(seed):
    picture(seed).save(file := io.BytesIO(), "png")
    return file.getvalue()


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "the cat sleeps"}]}]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("llava"), tiny.tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = tf.CLIPVisionConfig(**tiny.SIGLIP | {"num_hidden_layers": 2}, image_size=28, patch_size=7)
    mark = words.convert_tokens_to_ids("<image>")
    config = tf.LlavaConfig(vision_config=vision, text_config=tf.LlamaConfig(**tiny.TEXT), image_token_index=mark)
    torch.manual_seed(0)
    tiny.randomized(tf.LlavaForConditionalGeneration(config)).save_pretrained(folder)
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    shape = {"patch_size": 7, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    tf.LlavaProcessor(images, words, chat_template=TEMPLATE, **shape).save_pretrained(folder)
    return folder


@pytest.fixture
def first_sample(llava, tmp_path):
    def read(dataset):
        return Stages(llava, MixedQuantConfig(dataset=dataset, num_samples=1, cache_dir=tmp_path)).first_samples()[0]

    return read


def test_every_way_to_give_an_image_gives_the_processors_own_inputs(llava, first_sample, tmp_path):
    (tmp_path / "cat.png").write_bytes(png(0))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"Image": "cat.png", "messages": chat()}))
    inline = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png(0)).decode()}"}}
    forms = [
        tmp_path / "rows.jsonl",
        [{"image": picture(0), "messages": chat()}],
        [{"images": [{"bytes": png(0), "path": None}], "messages": chat({"type": "image", "text": None})}],
        [{"image": np.array(picture(0)), "conversations": [{"from": "human", "value": "<image>the cat sleeps"}]}],
        [chat({"type": "image", "image": picture(0)})],
        [chat({"type": "image", "path": str(tmp_path / "cat.png")})],
        [chat(inline)],
    ]
    expected = tf.AutoProcessor.from_pretrained(llava)(picture(0), "<user><image>the cat sleeps", return_tensors="pt")
    for sample in map(first_sample, forms):
        assert sample.equal(expected.input_ids[0])
        assert extras_of(sample).inputs["pixel_values"]().equal(expected.pixel_values)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"image": "gone.png", "text": "a"}, "row 1: can't read the image gone.png"),
        ({"image": b"no picture", "text": "a"}, "row 1: can't read the image"),
        ({"images": [], "messages": chat({"type": "image"})}, "1 places for images, but its image column holds 0"),
    ],
)
def test_a_bad_image_names_its_row(first_sample, row, said):
    with pytest.raises(MixqError, match=said):
        first_sample([row])


@pytest.mark.parametrize("kind", ["audio", "video", "image"])
def test_what_is_left_out_is_said(quantize, kind):
    with pytest.warns(UserWarning, match=f"row 1 has {kind} input.*Only the text"):
        quantize("llama", dataset=[chat({"type": kind, kind: "file"})] * 40)


@torch.no_grad()
def test_the_reported_kl_is_that_of_the_text_after_the_images(llava, tmp_path):
    def quantized(first):
        rows = [{"image": picture(first + seed), "caption": text} for seed, text in enumerate(tiny.texts(8))]
        held_out = [chat({"type": "image", "image": picture(99)})]
        config = MixedQuantConfig(
            dataset=rows + tiny.texts(), num_samples=10, seq_len=32, eval_dataset=held_out, cache_dir=tmp_path
        )
        return tf.AutoModelForImageTextToText.from_pretrained(llava, quantization_config=config)

    model, plain = quantized(0), tf.AutoModelForImageTextToText.from_pretrained(llava)
    inputs = tf.AutoProcessor.from_pretrained(llava)(picture(99), "<user><image>the cat sleeps", return_tensors="pt")
    is_text = inputs.input_ids != plain.config.image_token_id
    first, second = (one(**inputs).logits[is_text].log_softmax(-1) for one in (plain, model))
    quality = model.hf_quantizer.outcome.summary["quality"]
    assert quality["mean_kl_divergence"] == pytest.approx(
        (first.exp() * (first - second)).sum(-1).mean().item(), rel=0.01
    )
    assert (quality["samples_with_images"], quality["calibration_overlap"]) == (1, 0)
    assert all(map(torch.equal, model.model.vision_tower.parameters(), plain.model.vision_tower.parameters()))
    assert [quantized(seed).hf_quantizer.outcome.summary["cache_reused"] for seed in (0, 20)] == [True, False]


@torch.no_grad()
def test_features_that_a_model_adds_between_its_blocks_are_replayed(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    vision = tiny.QWEN_VISION | {"deepstack_visual_indexes": [0], "patch_size": 2, "temporal_patch_size": 1}
    marks = {"image_token_id": 300, "vision_start_token_id": 301, "vision_end_token_id": 302, "video_token_id": 303}
    config = tf.Qwen3VLConfig(
        text_config=tiny.TEXT | {"head_dim": 32, "rope_parameters": rope}, vision_config=vision, **marks
    )
    tiny.randomized(tf.Qwen3VLForConditionalGeneration(config)).save_pretrained(tmp_path)
    found = Stages(tmp_path, MixedQuantConfig(tokenizer=tiny.tokenizer(), cache_dir=tmp_path))
    ids = torch.tensor([5, 301, 300, 300, 300, 300, 302, 6, 7])
    extras = {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    extras["mm_token_type_ids"] = (ids == 300).long()[None]
    with (runner := found.opened.runner).shell() as shell:
        stream = shell.enter(stacked([found.encoder.attach(ids, extras)], [[0]]))
        for index in range(runner.structure.depth):
            stream.advance(runner.open(index), index)
        torch.testing.assert_close(shell.logits(stream.hidden[0].get()[0]), found.model(ids[None], **extras).logits[0])


def test_under_a_size_the_tower_is_calibrated_on_images_and_without_them_keeps_eight_bits(llava, tmp_path):
    rows = [{"image": picture(seed), "caption": text} for seed, text in enumerate(tiny.texts(16))]
    held_out = [chat({"type": "image", "image": picture(seed)}) for seed in range(90, 98)]

    def quantized(dataset, **options):
        given = {"dataset": dataset, "num_samples": 16, "seq_len": 32, "eval_dataset": held_out, "cache_dir": tmp_path}
        config = MixedQuantConfig(runtime="hf-mixq", **given, **{"target_size": 134_000} | options)
        return tf.AutoModelForImageTextToText.from_pretrained(llava, quantization_config=config)

    def tower(model):
        return {one.scheme.bits for one in model.model.vision_tower.modules() if hasattr(one, "scheme")}

    assert tower(quantized(tiny.texts())) == {8}
    assert min(tower(quantized(rows))) < 8
    pins = {"overrides": {"vision_tower": 2, "language_model": 8, "lm_head": 8}, "target_size": "1GB"}
    model, nearest = (quantized(rows, **pins, rounding=method) for method in ("gptq", "rtn"))
    assert kl(model) < 0.8 * kl(nearest)
    assert 0.2 < model.hf_quantizer.outcome.summary["predicted_kl"] / kl(model) < 5

    model.save_pretrained(tmp_path / "out")
    inputs = tf.AutoProcessor.from_pretrained(llava)(picture(99), "<user><image>the cat", return_tensors="pt")
    torch.testing.assert_close(hf_mixq.load(tmp_path / "out")(**inputs).logits, model(**inputs).logits)
