import pytest
import torch

from hf_mixq import MixqError
from hf_mixq.hf.data.sample import SampleBuffer, blended
from tests import tiny


def report_of(model):
    return model.hf_quantizer.outcome.state.reports.imatrix


@pytest.mark.parametrize(
    ("given", "expected"),
    [(4, [0, -1, -2, 1, -3, -4, 2, 3]), (2, [0, -1, -2, 1, -3, -4]), (1, [0, -1, -2, -3, -4])],
)
def test_added_rows_are_spread_among_the_first_given_ones(given, expected):
    rows = blended(SampleBuffer(iter(torch.arange(given))), 2, -torch.arange(1, 5))
    assert list(map(int, rows)) == expected


def test_given_rows_of_more_weight_come_sooner():
    rows = blended(SampleBuffer(iter(torch.arange(3))), 2, -torch.arange(1, 7), weight=3)
    assert list(map(int, rows)) == [0, -1, 1, -2, -3, -4, -5, -6, 2]


def test_written_samples_are_measured_and_declared(quantize):
    model = quantize("llama", num_samples=2, written_samples=3)
    report = report_of(model)
    assert report["collection"]["processed_samples"] == 5
    assert report["calib_dataset"].endswith(" and 3 samples written by the model itself")
    assert b"--written-samples 3" in model.hf_quantizer.outcome.state.files["README.md"]


def test_written_samples_leave_max_samples_to_the_dataset(quantize, tmp_path):
    folder = tiny.build("qwen3_moe", tmp_path / "qwen3_moe", num_experts=16)
    with pytest.warns(UserWarning, match="experts saw too few tokens"):
        model = quantize(folder, num_samples=2, written_samples=3, seq_len=4, max_samples=4)
    assert [one["processed_samples"] for one in report_of(model)["collection"]["rounds"]] == [5, 7]


def test_written_samples_hide_neither_an_empty_dataset_nor_a_short_one(quantize):
    with pytest.raises(MixqError, match="holds no text"):
        quantize("llama", dataset=[""], written_samples=8)
    with pytest.warns(UserWarning, match="gives 3. tokens, where 8 × 64"):
        quantize("llama", dataset=["a" * 30], written_samples=8)
