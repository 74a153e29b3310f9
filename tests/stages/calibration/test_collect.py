import pytest
import torch

from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.hf.model import memory
from hf_mixq.stages.calibration import backward, collect, forward, self_generation
from hf_mixq.stages.calibration.rng import PROBES, logit_probes, uniforms
from hf_mixq.utils import snapshots
from tests import tiny
from tests.first_stages import Stages


@pytest.fixture
def job(source, tmp_path):
    def make(model, load=None, **options):
        small = {"dataset": tiny.texts(), "num_samples": 4, "seq_len": 32, "cache_dir": tmp_path / "cache"}
        folder = source(model) if isinstance(model, str) else model
        return Stages(folder, MixedQuantConfig(**small | options), **load or {})

    with torch.no_grad():
        yield make


def report_of(model):
    return model.hf_quantizer.outcome.state.reports.imatrix


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_blockwise_statistics_equal_those_of_one_whole_backward_pass(job, family):
    found = job(family, batch_size=3)
    measurement = found.measure()
    seen = {}

    def watch(name):
        def hook(module, args, output):
            output.retain_grad()
            seen[name] = args[0], output

        found.model.get_submodule(name).register_forward_hook(hook)

    layers = [layer for layer in found.structure.layers if layer.block is not None]
    for layer in layers:
        watch(layer.name)
    with torch.enable_grad():
        logits = found.model(torch.stack(measurement.swapped)).logits.flatten(0, 1)
        points = torch.cat([uniforms(0, PROBES, row, 32) for row in range(4)])
        logits.backward(logit_probes(logits.detach().softmax(-1), points))
    for layer in layers:
        ours = measurement.as_measured(layer.block)[layer.name]
        inputs, gradients = (t.flatten(0, 1).square() for t in (seen[layer.name][0], seen[layer.name][1].grad))
        pairs = [(ours.input_squares, inputs.sum(0)), (ours.output_energy, gradients.sum(0))]
        pairs += [(ours.weighted_inputs, gradients.sum(1) @ inputs)]
        assert all((first - second).norm() <= 2e-3 * second.norm() for first, second in pairs), layer.name


def test_without_gptq_the_statistics_are_each_texts_squared_weight_gradient(job):
    found = job("llama", rounding="imatrix", batch_size=3)
    measurement = found.measure()
    layers = [layer for layer in found.structure.layers if layer.block is not None]
    weights = [found.model.get_submodule(layer.name).weight.requires_grad_() for layer in layers]
    squares = [torch.zeros_like(weight) for weight in weights]
    for row, ids in enumerate(measurement.given):
        with torch.enable_grad():
            logits = found.model(ids[None]).logits[0]
        probes = logit_probes(logits.softmax(-1), uniforms(0, PROBES, row, 32))
        for total, gradient in zip(squares, torch.autograd.grad(logits, weights, probes), strict=True):
            total += gradient.square()
    for layer, total in zip(layers, squares, strict=True):
        ours = measurement.as_measured(layer.block)[layer.name]
        pairs = [(ours.output_energy, total.sum(1)), (ours.weighted_inputs, total.sum(0))]
        assert all((first - second).norm() <= 2e-3 * second.norm() for first, second in pairs), layer.name


@pytest.mark.parametrize(("rounding", "swaps"), [("gptq", True), ("imatrix", False), ("autoround", False)])
def test_only_gptq_swaps_tokens_and_the_given_text_is_kept(job, rounding, swaps):
    found = job("llama", rounding=rounding)
    measurement = found.measure()
    given = torch.stack(found.first_samples())
    assert torch.stack(measurement.given).equal(given)
    assert torch.stack(measurement.swapped).equal(given) != swaps


def test_a_second_budget_measures_nothing_but_other_tokens_and_weights_do(job, tmp_path):
    folder = tiny.build("llama", tmp_path / "llama")
    assert not job(folder, target_bpw=4).measure().reused
    assert job(folder, target_bpw=6, runtime="transformers").measure().reused
    assert not job(folder, dataset=tiny.texts(seed=1)).measure().reused
    assert not job(folder, seed=1).measure().reused
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    assert not job(folder).measure().reused


def test_a_second_budget_takes_the_sensitivities_from_the_cache_unless_its_candidates_differ(job, monkeypatch):
    def predicted(**options):
        found = job("mixtral", **options)
        return found.estimate(found.measure()).predicted

    first = predicted(target_bpw=4)
    monkeypatch.setattr("hf_mixq.stages.sensitivity.fisher.budgeted_stacks", lambda *_: ())
    assert predicted(target_bpw=5) == first and not first.proxied
    assert predicted(target_bpw=5, group_sizes=32).proxied


@pytest.mark.parametrize("name", ["block-0001.safetensors", "ends.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_entry_is_recomputed(job, name, damage):
    found = job("llama")
    first = found.measure()
    path = first.entry.folder / name
    whole = path.read_bytes()
    if damage == "remove":
        path.unlink()
    else:
        path.write_bytes(whole[:-40] if damage == "cut" else whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    assert not found.measure().reused
    assert found.measure().reused
    assert name == "manifest.json" or path.read_bytes() == whole


def test_rounds_go_on_until_the_experts_are_covered(quantize):
    collection = report_of(quantize("mixtral", num_samples=1, seq_len=12, max_samples=50))["collection"]
    assert [one["coverage_sufficient"] for one in collection["rounds"]][-2:] == [False, True]
    assert collection["processed_samples"] == len(collection["rounds"])
    assert collection["coverage"]["p05_count"] >= 16


def test_unseen_experts_are_packed_and_named_and_coverage_is_not_sufficient(quantize, tmp_path):
    folder = tiny.build("qwen3_moe", tmp_path / "qwen3_moe", num_experts=16)
    with pytest.warns(UserWarning, match="experts saw too few tokens"):
        model = quantize(folder, dataset=[[7, 7, 7, 7] * 9], num_samples=2, seq_len=4, max_samples=4)
    report = report_of(model)
    assert len(report["collection"]["rounds"]) == 2
    assert report["missing"] and not report["collection"]["coverage_sufficient"]
    unseen = report["missing"][0]
    assert report["pooled_experts"][unseen.rpartition(".")[0]] == 0
    assert model.get_submodule(unseen).matrix().dequantize().std() == pytest.approx(0.08, rel=0.15)


def test_the_batch_halves_when_memory_runs_out(job, monkeypatch):
    original = forward.measure_block

    def picky(model, index, only, streams):
        if len(streams[0].hidden[0].get()) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(model, index, only, streams)

    monkeypatch.setattr(forward, "measure_block", picky)
    with pytest.warns(UserWarning, match="Out of memory"):
        assert job("llama", batch_size=4).measure().batch_size == 1


def test_activations_that_are_not_finite_name_their_layer(job):
    found = job("llama")
    found.model.get_submodule("model.layers.1.post_attention_layernorm").weight.fill_(1e19)
    with pytest.raises(MixqError, match=r"layers\.1\.mlp\..* not finite"):
        found.measure()


def test_written_text_follows_the_seed_and_not_the_batch(job, monkeypatch, tmp_path):
    def text(name, **options):
        return torch.stack(job("llama", dataset=None, cache_dir=tmp_path / name, **options).first_samples())

    first = text("first")
    assert first.shape == (4, 32) and (first[:, 0] == 1).all()
    assert not text("reseeded", seed=1).equal(first)
    monkeypatch.setattr(self_generation, "_HOST_WIDTH", 1)
    assert text("narrow").equal(first)


@pytest.mark.parametrize(("tokens", "continued"), [(100, 4), (9, 2), (3, 0)])
def test_up_to_half_of_the_written_text_goes_on_from_the_dataset(job, tokens, continued):
    given = list(range(150, 150 + tokens))
    samples = job("llama", dataset=[given], num_samples=1, seq_len=32, written_samples=8).first_samples()
    starts = [tuple(sample[1:5].tolist()) for sample in samples[1:]]
    assert len({start for start in starts if start == tuple(given[start[0] - 150 :][:4])}) == continued


def test_each_experts_statistics_are_those_of_its_own_tokens(job):
    found = job("mixtral", batch_size=3, max_samples=4)
    measurement, experts, seen = found.measure(), found.model.model.layers[1].mlp.experts, []

    def hook(_, args, output):
        output.retain_grad()
        seen.extend([*args, output])

    experts.register_forward_hook(hook)
    with torch.enable_grad():
        logits = found.model(torch.stack(measurement.swapped)).logits.flatten(0, 1)
        points = torch.cat([uniforms(0, PROBES, row, 32) for row in range(4)])
        logits.backward(logit_probes(logits.detach().softmax(-1), points))
    inputs, choices, gates, output = seen
    for index, weight in enumerate(experts.gate_up_proj):
        tokens, place = torch.where(choices == index)
        gate, up = (inputs[tokens] @ weight.T).chunk(2, 1)
        inner, gradients = (experts.act_fn(gate) * up).square(), (output.grad[tokens] * gates[tokens, place, None]) ** 2
        reader, down = (
            measurement.as_measured(1)[f"model.layers.1.mlp.experts.{index}.{name}_proj"] for name in ("up", "down")
        )
        pairs = [(reader.input_squares, inputs[tokens].square().sum(0)), (down.input_squares, inner.sum(0))]
        pairs += [(down.output_energy, gradients.sum(0)), (down.weighted_inputs, gradients.sum(1) @ inner)]
        assert all((first - second).norm() <= 2e-3 * second.norm() for first, second in pairs), index
    tempered = output.grad / output.grad.norm(dim=1, keepdim=True).clamp_min(1e-15).sqrt()
    (shared,) = measurement.as_measured(1)["model.layers.1.mlp.experts"].row_covariance
    expected = tempered.T @ tempered
    damping = float(shared.trace() / expected.trace())
    assert round(damping, 2) in (1, 2, 5)  # validation chooses it
    expected.diagonal().mul_(damping)
    assert (shared - expected).norm() <= 2e-3 * shared.norm()
    assert reader.row_discount is None and 0 < down.row_discount.mean() < 1


def test_blending_experts_leaves_the_stored_statistics_alone(job):
    found = job("mixtral", max_samples=4)
    measurement, name = found.measure(), "model.layers.1.mlp.experts.down_proj"
    stored = measurement.of_block(1, [])[name].input_squares.clone()
    assert (measurement.of_block(1, found.structure.by_block[1])[name].input_squares > stored).all()
    assert measurement.of_block(1, [])[name].input_squares.equal(stored)


def test_rounds_stop_when_they_bring_the_lacking_experts_nothing(job, tmp_path):
    folder = tiny.build("qwen3_moe", tmp_path / "qwen3_moe", num_experts=16)
    found = job(folder, dataset=[[7] * 4000], num_samples=4, seq_len=16, max_samples=64, rounding="imatrix")
    assert [one["collection_sufficient"] for one in found.measure().collection["rounds"]] == [False, False]


def test_further_rounds_pass_over_blocks_whose_experts_are_covered(job, monkeypatch):
    visited, original = [], forward.measure_block

    def noting(model, index, *rest):
        sums, ranges = original(model, index, *rest)
        if sums:
            visited.append(index)
        return sums, ranges

    monkeypatch.setattr(forward, "measure_block", noting)
    monkeypatch.setattr(collect, "lacking_experts", lambda *_: {"model.layers.0.mlp.experts": [1]})
    job("mixtral", num_samples=1, seq_len=8, max_samples=2).measure()
    assert visited == [0, 1, 0]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("finished", [1, 3])
def test_a_measurement_that_was_cut_off_goes_on_to_the_same_bytes(job, monkeypatch, tmp_path, family, finished):
    def files(measurement):
        return {path.name: path.read_bytes() for path in measurement.entry.folder.glob("*.safetensors")}

    def counted(step):
        def run(*given):
            if len(steps) == limit:
                raise KeyboardInterrupt
            steps.append(step)
            return step(*given)

        return run

    options = {"max_samples": 4, "gradient_samples": 2}  # so that some samples only go forward
    straight = job(family, **options, cache_dir=tmp_path / "straight").measure()
    monkeypatch.setattr(snapshots, "WORK_TO_SAVING", 0)
    monkeypatch.setattr(forward, "measure_block", counted(forward.measure_block))
    monkeypatch.setattr(backward.BackwardPass, "_block", counted(backward.BackwardPass._block))
    steps, limit = [], finished
    with pytest.raises(KeyboardInterrupt):
        job(family, **options).measure()
    limit = None
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1)  # so that a fresh start would take smaller batches
    resumed = job(family, **options).measure()
    assert (files(resumed), resumed.ranges) == (files(straight), straight.ranges)
    assert len(steps) == 4  # two blocks, each once in each direction
    assert not list((tmp_path / "cache" / "resume").iterdir())


@pytest.mark.parametrize("rounding", ["gptq", "imatrix"])
def test_inputs_are_measured_on_all_samples_and_not_only_on_those_for_gradients(job, rounding):
    found = job("mixtral", num_samples=8, max_samples=8, gradient_samples=2, seq_len=96, rounding=rounding).measure()
    assert found.counts["model.layers.1.self_attn.q_proj"] == 8 * 96
