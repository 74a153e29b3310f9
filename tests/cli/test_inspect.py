import contextlib
import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_mixq import MixqError
from hf_mixq.api.inspect import summarize
from hf_mixq.cli.console import outline_text
from hf_mixq.stages.sensitivity.training import read_training_statistics, write_training_statistics

TRAINED = {"a": {"activation_rms_ema": 1.5, "grad_norm_var": 0}}
FILES = {
    "dynquant": {
        "schema": "dynquant_allocation_v1",
        "group_size": 128,
        "maps": {"3.00": {"nbytes": 99, "violations": [{"name": "a"}], "bits": {"a": 2, "b": 3, "c": 3}}},
    },
    "optiq": {"target_bpw": 5.0, "per_layer": {"a": {"bits": 8, "group_size": 64}, "b": {"bits": 4, "group_size": 64}}},
    "auto-round": {
        "quant_method": "auto-round",
        "bits": 4,
        "group_size": 128,
        "extra_config": {"a": {"bits": 16, "data_type": "fp"}, "b": {"bits": 16, "data_type": "float"}},
    },
    "imatrix": {
        "collection": {"rounds": [{}], "coverage_sufficient": True},
        "applied": ["a", "b"],
        "missing": ["c"],
        "mismatched": [],
    },
    "report": {"summary": {"ratio": 3.5}, "tensors": [{"reason": "8-bit"}, {"reason": "8-bit"}, {"reason": "small"}]},
    "statistics": {"schema": "dynquant_stats_v2", "layers": TRAINED},
    "ours": {"schema": "hf_mixq_allocation_v1", "maps": {"4": {"per_layer": {"a": {"bits": "ternary", "sym": True}}}}},
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("inspected") / "file"


def inspect(path, document):
    path.write_text(json.dumps(document))
    return summarize(path)


def test_other_tools_maps(path):
    assert inspect(path, FILES["dynquant"]) == {
        "kind": "DynQuant bit map",
        "maps": {
            "3.00": {
                "modules": 3,
                "modules_by_bits": {"2": 1, "3": 2},
                "float_modules": 0,
                "nbytes": 99,
                "violations": 1,
            }
        },
    }
    assert inspect(path, FILES["optiq"])["maps"]["map"]["modules_by_bits"] == {"4": 1, "8": 1}
    found = inspect(path, FILES["auto-round"])["maps"]["map"]
    assert (found["default"], found["float_overrides"]) == ("4-bit g128", 2)


def test_other_tools_reports(path):
    found = inspect(path, FILES["imatrix"])
    assert (found["applied"], found["missing"], found["coverage_sufficient"]) == (2, 1, False)
    assert "claims sufficient coverage" in found["note"]
    assert inspect(path, FILES["report"])["tensors"] == {"8-bit": 2, "small": 1}
    assert inspect(path, FILES["statistics"]) == {"kind": "training statistics", "modules": 1, "with_moments": 0}


def test_our_own_files(quantize, tmp_path):
    quantize("llama", target_bpw=5, bits=4, group_sizes=64, rounding="imatrix").save_pretrained(tmp_path)
    assert summarize(tmp_path)["maps"]["5"]["modules_by_bits"] == {"4": 14}
    assert summarize(tmp_path / "config.json")["maps"]["map"]["default"] == "4-bit g64"
    assert summarize(tmp_path / "quantization_report.json")["tensors"]["4-bit g64"] == 14
    found = summarize(tmp_path / "imatrix_report.json")
    assert (found["applied"], found["processed_samples"], found["coverage_sufficient"]) == (14, 8, True)
    for name in ("model.safetensors", "bits.png", "tokenizer.json", "README.md"):
        with pytest.raises(MixqError, match=name):
            summarize(tmp_path / name)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("kind", FILES)
def test_any_field_of_a_wrong_kind_is_summarized_or_refused(path, kind):
    document = copy.deepcopy(FILES[kind])
    for node, key in list(places(document)):
        kept = node[key]
        for node[key] in (None, True, -1, 10**400, float("nan"), "", "²", "4:", [], [[]], [{}], {}, {"a": {}}):
            with contextlib.suppress(MixqError):
                assert outline_text(inspect(path, document)).startswith("kind: ")
        node[key] = kept


@given(
    st.integers(0, 400), st.binary(min_size=1, max_size=3) | st.sampled_from([b"9", b"I", b"-", b"U"]), st.booleans()
)
def test_damaged_training_statistics_are_read_or_refused(path, start, noise, is_cut):
    write_training_statistics(path, TRAINED, {"a:input_moments": torch.ones(2), "a:output_moments": torch.ones(3)})
    assert read_training_statistics(path)["a"].output_moments.tolist() == [1, 1, 1]
    content = path.read_bytes()
    path.write_bytes(content[:start] + (b"" if is_cut else noise + content[start + len(noise) :]))
    with contextlib.suppress(MixqError):
        assert summarize(path)["modules"] == 1


def test_training_statistics_that_are_not_finite_are_refused(path):
    write_training_statistics(path, TRAINED, {"a:input_moments": torch.tensor([1, torch.nan])})
    with pytest.raises(MixqError, match="a:input_moments is negative or not finite"):
        summarize(path)
