import pytest

from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.api.problem import rules_for
from hf_mixq.formats.gguf.presets import KERNEL_TIMES, Matrix, Shapes
from hf_mixq.quant.layer import Layer
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.spec.resolving import resolve
from hf_mixq.stages.allocation import speed
from hf_mixq.stages.allocation.allocator import Allocator
from hf_mixq.stages.allocation.plans import Problem, Sensitivities
from hf_mixq.stages.allocation.speed import FAST_ENOUGH, KL_FOR_TIME, kernel_times
from hf_mixq.stages.allocation.units import build_units

LAYERS = [Layer.named(f"model.layers.{block}.mlp.up_proj", 256, 512, block) for block in range(40)]


def planned(bpw, usual_time=None, **options):
    """The plan, its KL and its time."""
    rules = rules_for(
        resolve(MixedQuantConfig(runtime="llama.cpp", **{"bits": sorted(GGML_TYPES.keys() - {"Q2_0"})} | options))
    )
    problem = Problem(build_units(LAYERS, rules), rules, other_bytes=0, usual_time=usual_time)
    costs = {
        unit.name: {s: (5 + place) * 4.0 ** -(8 * s.packed_bytes(1, 256) / 256) for s in unit.options}
        for place, unit in enumerate(problem.units)
    }
    sensitivities = Sensitivities("test", costs)
    plan = Allocator(problem, sensitivities).allocate(problem.budget_for_bpw(bpw), {"label": str(bpw)})
    return plan, plan.cost(sensitivities), sum(KERNEL_TIMES[str(one)] for one in plan.choices) / len(LAYERS)


def test_every_type_has_a_time():
    assert set(KERNEL_TIMES) == {*GGML_TYPES, "MXFP4", "NVFP4", "float"}


def test_a_four_bit_plan_gives_up_little_kl_for_speed():
    (_, kl, time), (_, least_kl, slow) = planned(4.7), planned(4.7, weigh_speed=False)
    assert time < slow
    assert least_kl < kl < 1.03 * least_kl


def test_the_trade_is_recorded(monkeypatch):
    monkeypatch.setattr(speed, "KL_FOR_TIME", 3)
    (plan, kl, time), (_, least_kl, slow) = planned(5), planned(5, weigh_speed=False)
    assert (plan.speed_trade.kl_ratio, plan.speed_trade.time_ratio) == pytest.approx((kl / least_kl, time / slow))


def test_a_narrow_plan_may_be_as_slow_as_llama_quantizes_file_of_its_size():
    shapes = Shapes([Matrix(f"blk.{block}.ffn_up.weight", 256, 512) for block in range(40)], 0, 40, 1, 0)
    (plan, kl, time), (_, hasty_kl, _) = planned(2.6, shapes.usual_time), planned(2.6)
    assert FAST_ENOUGH < time <= 1.05 * KERNEL_TIMES["IQ2_S"] == pytest.approx(shapes.usual_time(plan.file_bytes, None))
    assert kl < hasty_kl
    assert shapes.usual_time(shapes.file_bytes("Q4_0"), None) == 0


def test_an_embedding_takes_the_narrowest_types_only_on_request():
    def options(**given):
        rules = rules_for(resolve(MixedQuantConfig(runtime="llama.cpp", **given)))
        return set(map(str, build_units([Layer.named("model.embed_tokens", 1024, 256, None)], rules)[0].options))

    assert set(GGML_TYPES) - options() == {"IQ1_S", "IQ1_M", "IQ2_XXS", "Q2_0", "Q4_1", "Q5_1"}
    assert options(bits="IQ1_S") >= {"IQ1_S"}


@pytest.mark.parametrize("bpw", [2.7, 3, 3.5, 4, 4.3, 5, 5.5, 6, 7, 8.5])
def test_speed_is_never_dear_and_the_budget_is_still_spent(bpw):
    (plan, kl, time), (_, least_kl, slow) = planned(bpw), planned(bpw, weigh_speed=False)
    assert bpw - 0.1 < plan.bpw <= bpw
    assert kl * time**KL_FOR_TIME <= least_kl * slow**KL_FOR_TIME * (1 + 1e-9)


@pytest.mark.parametrize(("tied", "shares"), [(True, [0.5, 0.25, 0.25]), (False, [0, 0.5, 0.5])])
def test_only_weights_that_a_token_multiplies_take_time(tied, shares):
    layers = [Layer.named("model.embed_tokens", 1024, 256, None), LAYERS[0]]
    layers += [Layer.named(f"model.layers.0.mlp.experts.{number}.up_proj", 256, 256, 0) for number in range(8)]
    units = build_units(layers, rules_for(resolve(MixedQuantConfig(runtime="llama.cpp", bits="Q4_0"))))
    assert kernel_times(units, KERNEL_TIMES, top_k=2, tied=tied)[:, 0].tolist() == shares


def test_other_runtimes_refuse_the_switch():
    with pytest.raises(MixqError, match="weigh_speed is only used by"):
        MixedQuantConfig(weigh_speed=False)
