"""One type for each way in which architectures have gone wrong. `make test-families` tries them all."""

import pytest

from tests.sweep.judge import REFUSED, WORKS, judge

SAMPLE = [
    ("gpt_neo", "vllm", REFUSED, "attn.attention"),  # the stock loader misreads its attention
    ("falcon_h1", "hf-mixq", WORKS, ""),  # buffers that the loader must compute
    ("mamba", "hf-mixq", WORKS, ""),  # reads the weights of dt_proj and of its head
    ("nemotron_h", "vllm", WORKS, ""),  # renamed on loading, and an infinity in its config
    ("deepseek_v4", "hf-mixq", WORKS, ""),  # its head's weight is renamed by its full name
    ("olmo", "vllm", WORKS, ""),  # once packed, its blocks have no parameters
    ("phimoe", "vllm", WORKS, ""),  # its router is a subclass of nn.Linear
    ("openai-gpt", "hf-mixq", WORKS, ""),  # its modules return lists
    ("cpmant", "vllm", REFUSED, "positions for 24 tokens"),
    ("falcon", "vllm", REFUSED, "FalconLinear"),
    ("falcon", "hf-mixq", WORKS, ""),
    ("mimo_v2_flash", "vllm", REFUSED, 'runtime="hf-mixq" works'),
]


@pytest.mark.parametrize(("model_type", "runtime", "verdict", "words"), SAMPLE)
def test_a_type_works_or_is_refused_before_measuring(rehearsing, tmp_path, model_type, runtime, verdict, words):
    finding = judge(model_type, tmp_path, [runtime])[runtime]
    assert finding.verdict == verdict, finding.detail
    assert words in finding.detail and bool(words) == bool(finding.detail), finding.detail
