import copy
import json
from contextlib import suppress

import pytest

from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.spec.options import OPTIONS
from hf_mixq.spec.sizes import format_size, parse_size


def test_the_budget_is_four_and_a_half_bits_unless_another_is_given():
    assert (MixedQuantConfig().target_bpw, MixedQuantConfig(3).target_bpw) == (4.5, 3.0)
    sized = MixedQuantConfig(target_size="4GB")
    assert (sized.target_bpw, sized.target_size) == (None, 4_000_000_000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_bwp": 4}, "no option 'target_bwp'. Did you mean 'target_bpw'"),
        ({"group_size": 64}, "Did you mean 'group_sizes'"),
        ({"quant_method": "gptq"}, "no option 'quant_method'"),
        ({"target_bpw": 4, "max_kl": 0.1}, "target_bpw and max_kl are both set"),
        ({"target_bpw": float("nan")}, "finite number"),
        ({"target_size": "4 gigs"}, "is not a size"),
        ({"plan": ""}, "plan is empty"),
        ({"runtime": "vlm"}, "Did you mean 'vllm'"),
        ({"rounding": "feedback"}, "not one of gptq"),
        ({"rounding": "RTN"}, "not one of gptq"),
        ({"sensitivity": "fischer"}, "Did you mean 'fisher'"),
        ({"bits": 3, "runtime": "vllm-marlin"}, "vllm-marlin runs 4, 8"),
        ({"group_sizes": 48}, "32, 64, 128"),
        ({"overrides": {"a": {"bit": 4}}}, "Did you mean 'bits'"),
        ({"floors": {"atention": 4}}, "Did you mean 'attention'"),
        ({"seq_len": 1}, "greater than or equal to 2"),
        ({"seed": 2**32}, "less than or equal to 4294967295"),
        ({"max_samples": 4}, "at least 128"),
        ({"written_samples": 4}, "raise num_samples"),
        ({"written_samples": -1, "dataset": ["a"]}, "greater than or equal to 0"),
        ({"trust_remote_code": "false"}, "valid boolean"),
        ({"dataset": "wikitext"}, "Did you mean 'wikitext2'"),
        ({"dataset": "data/missing.jsonl"}, "is not a file"),
        ({"dataset": "Text, not a list of it. " * 99}, "is not a file"),
        ({"dataset": {"a", "b"}}, "is a set"),
        ({"text_column": "body"}, "dataset, which is not set"),
        ({"evaluate": False, "max_kl": 0.1}, "rules out max_kl"),
        ({"imatrix": "a.gguf"}, 'only used by rounding="imatrix"'),
    ],
)
def test_a_wrong_option_is_refused_with_the_way_out(options, message):
    with pytest.raises(MixqError, match=message):
        MixedQuantConfig(**options)


ODD = {
    "object": object(), "True": True, "-1": -1, "0": 0, "2.5": 2.5, "huge": 10**400, "1j": 1j, "empty": "",
    "word": "a" * 999, "bytes": b"a", "[]": [], "[[]]": [[]], "dict": {1: [2]},
}  # fmt: skip
ACCEPTED = {
    "target_bpw": "2.5", "target_size": "2.5", "max_kl": "2.5", "plan": "word", "cache_dir": "word",
    "modules_to_not_convert": "word []", "dataset": "[] [[]] dict", "eval_dataset": "[] [[]] dict", "seed": "0",
    "written_samples": "0", "weigh_speed": "True", "evaluate": "True", "trust_remote_code": "True",
    "scale_channels": "True", "projector": "True", "tokenizer": "word",
    **dict.fromkeys(("num_samples", "max_samples", "gradient_samples", "seq_len", "batch_size"), "huge"),
    **dict.fromkeys(("tensor_parallel", "eval_samples", "context"), "huge"),
}  # fmt: skip


@pytest.mark.parametrize("name", OPTIONS)
def test_an_odd_value_is_refused_unless_it_has_a_meaning(name):
    accepted = []
    for label, value in ODD.items():
        with suppress(MixqError):
            json.loads(MixedQuantConfig(**{name: value}).to_json_string())
            accepted.append(label)
    assert accepted == ACCEPTED.get(name, "").split()


def test_a_config_survives_json_and_copying():
    config = MixedQuantConfig(target_size="1GiB", bits=(3, 4), overrides={"down_proj": (8, 32)}, dataset=["a"])
    assert MixedQuantConfig.from_dict(json.loads(config.to_json_string(use_diff=False))) == config
    assert copy.deepcopy(config) == config != MixedQuantConfig()


def test_the_repr_shows_what_was_set_and_no_text():
    shown = repr(MixedQuantConfig(dataset=["secret"], seed=1))
    assert shown == "MixedQuantConfig(target_bpw=4.5, dataset='in-memory list', seed=1)"


def test_sizes():
    given = ("4GB", "3.5GiB", " 1.1 gb ", "500M", "1_000", "4e9", 4e9, "8.2GB")
    expected = [4 * 10**9, 3_758_096_384, 11 * 10**8, 5 * 10**8, 1000, 4 * 10**9, 4 * 10**9, 82 * 10**8]
    assert [parse_size(size, "size") for size in given] == expected
    assert list(map(format_size, (999, 1500, 4e9))) == ["999 B", "1.50 kB", "4.00 GB"]
    for size in ("1,5GB", "-1GB", "GB", 0, True, float("inf")):
        with pytest.raises(MixqError, match="is not a size"):
            parse_size(size, "size")
