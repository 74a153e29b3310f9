import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_mixq import MixedQuantConfig
from hf_mixq.hf.model.replace import adjustable_vectors
from hf_mixq.hf.model.tracing import trace_stages
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.scaling import LARGEST_SCALE, column_scales
from hf_mixq.quant.types.integer import Integer
from hf_mixq.spec.settings import EFFORTS, Effort
from hf_mixq.stages.rounding.scaling import ChannelScaler
from tests import tiny
from tests.first_stages import Stages

IDS = torch.arange(5, 45)[None]
MLP = {"mlp.up_proj"}
NORMS = {"input_layernorm", "post_attention_layernorm"}


def test_scales_lower_the_error_where_channels_differ_and_are_left_out_where_they_dont():
    torch.manual_seed(0)
    even, rows = torch.randn(512, 256), torch.ones(512)
    assert column_scales(even, rows, torch.ones(256), 64) is None
    weight, columns = even * torch.randn(256).mul(0.3).exp(), torch.randn(256).exp()

    def error(scales):
        rounded = round_to_nearest(weight * scales, Integer(4, 64), columns / scales**2).dequantize() / scales
        return (rounded - weight).square().sum(0) @ columns

    scales = column_scales(weight, rows, columns, 64)
    assert error(scales) < 0.75 * error(torch.ones(256))
    assert 1 / LARGEST_SCALE <= scales.min() < scales.max() <= LARGEST_SCALE


@pytest.mark.parametrize("dead", ["weight", "rows", "columns"])
def test_a_dead_layer_gets_no_scales_or_finite_ones(dead):
    given = {"weight": torch.arange(64.0 * 64).view(64, 64).sin(), "rows": torch.ones(64), "columns": torch.ones(64)}
    scales = column_scales(**given | {dead: given[dead] * 0}, group_size=32)
    assert scales is None or scales.isfinite().all()


def with_every_site(folder, change=None):
    """The producers that were scaled, by block, and how far the logits moved."""
    stages = Stages(folder, MixedQuantConfig(runtime="hf-mixq", seq_len=64))
    runner, found = stages.opened.runner, []
    change and change(stages.model)
    schemes = {layer.name: Integer(4, 32) for layer in runner.structure.layers if layer.role != "router"}
    scaler = ChannelScaler(runner, schemes, adjustable_vectors(stages.model))
    with runner.shell() as shell:
        stream = shell.enter([IDS])
        for index in range(runner.structure.depth):
            block = runner.open(index)
            sites = scaler.sites(index, block, [stage.names for stage in trace_stages(block, index, stream)])
            for site in sites:
                columns = block.get_parameter(f"{site.readers[0]}.weight").shape[1]
                site.apply(block, 2 ** torch.arange(columns).sin())
            stream.advance(block, index)
            found.append({site.producer for site in sites})
        logits, expected = shell.logits(stream.hidden[0].get()[0]), stages.model(IDS).logits[0]
    return found, float((logits - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("family", "producers"),
    [
        ("llama", MLP | NORMS),
        ("phi3", {"mlp.gate_up_proj"} | NORMS),
        ("gemma3", MLP | {"input_layernorm", "pre_feedforward_layernorm"}),
        ("gemma4", MLP | {"input_layernorm", "pre_feedforward_layernorm"}),
        ("gpt2", {"ln_1", "ln_2"}),  # GELU doesn't let a factor through
        ("mixtral", {"input_layernorm"}),  # the router reads the other
        ("qwen3_5_moe", {"input_layernorm", "mlp.shared_expert.up_proj"}),
    ],
)
@torch.no_grad()
def test_sites_are_found_and_change_no_output(source, family, producers):
    found, misfit = with_every_site(source(family))
    assert found[-1] == producers
    assert misfit < (5e-3 if family == "gpt2" else 1e-4)  # its norms' biases are rounded as they will be stored


@torch.no_grad()
def test_a_clamp_that_the_probe_text_stays_under_rules_the_site_out(source):
    def clamp(model):
        plain = type(mlp := model.model.layers[1].mlp)

        def forward(self, rows):
            return self.down_proj(self.act_fn(self.gate_proj(rows)) * self.up_proj(rows).clamp(-10, 10))

        mlp.__class__ = type("Clamped", (plain,), {"forward": forward})

    assert with_every_site(source("llama"), clamp)[0] == [MLP | NORMS, NORMS]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A Llama whose inner channels differ in size, as trained ones do."""
    folder = tiny.build("llama", tmp_path_factory.mktemp("uneven") / "llama")
    tensors, sizes = load_file(folder / "model.safetensors"), 2 ** torch.arange(128).sin()
    for key in tensors:
        factor = sizes[:, None] if "up_proj" in key else 1 / sizes if "down_proj" in key else 1
        tensors[key] = (tensors[key] * factor).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def scaling_alone(monkeypatch):
    monkeypatch.setitem(EFFORTS, "best", Effort(scales_channels=True))
    return {"effort": "best", "eval_samples": 8}


def test_scaling_lowers_the_kl_and_can_be_switched_off(quantize, uneven, scaling_alone):
    attention = {"self_attn": 8, "gate_proj": 8}
    options = {"runtime": "transformers", "overrides": attention | {"up_proj": 8, "down_proj": "3:64"}, "target_bpw": 9}
    scaled, plain = (
        quantize(uneven, scale_channels=on, evaluate=True, **options, **scaling_alone) for on in (True, False)
    )
    kl = [model.hf_quantizer.outcome.summary["quality"]["mean_kl_divergence"] for model in (scaled, plain)]
    assert kl[0] < 0.8 * kl[1]
    original = load_file(uneven / "model.safetensors")["model.layers.0.mlp.up_proj.weight"].float()
    moved = [(one.model.layers[0].mlp.up_proj.matrix().dequantize() - original).norm() for one in (scaled, plain)]
    assert moved[1] < 0.1 * original.norm() < moved[0]


def test_a_float_layer_is_never_scaled(quantize, uneven, tmp_path, scaling_alone):
    quantize(uneven, **scaling_alone, modules_to_not_convert="down_proj", bits=8, target_bpw=9).save_pretrained(
        tmp_path
    )
    saved, source = (load_file(folder / "model.safetensors") for folder in (tmp_path, uneven))
    # The norms before packed layers may take scales.
    floats = [key for key in saved if key in source and "layernorm" not in key]
    assert any("down_proj" in key for key in floats)
    assert all(saved[key].equal(source[key]) for key in floats)
