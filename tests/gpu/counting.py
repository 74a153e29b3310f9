"""Run as a script: quantizes toy models on the pretend accelerator, and prints what it counted as JSON."""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as tf

import hf_mixq
from hf_mixq.hf.model.memory import SEARCH_BYTES, working_bytes
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.quant import scheme
from hf_mixq.quant.gptq import ColumnRounder
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.qtensor import Packed
from hf_mixq.quant.types.affine import Affine
from hf_mixq.quant.types.codebook import GGML_TYPES
from tests import tiny
from tests.gpu import models, pretend

# These wait once a batch for the whole model, as Transformers builds its masks, or once a file.
_OUTER = ("hf/model/runner.py", "hf/model/materialize.py", "utils/shards.py")


def counted(config, device, count=4, length=32, **more):
    with tempfile.TemporaryDirectory() as work:
        model, ledger = (
            tf.AutoModelForCausalLM.from_pretrained(models.write(config, Path(work, "float"))),
            pretend.LEDGER,
        )
        estimate = (
            working_bytes(find_structure(model.to(device)), config, length, torch.bfloat16, True, 80 << 30)
            - SEARCH_BYTES
        )
        resident, settings = ledger.live, models.options(config, count, length, work, max_samples=count, **more)
        ledger.reset()
        hf_mixq.quantize(model, settings)
        found = {"launches": ledger.launches.total(), "waits": ledger.waits.total(), "estimate": estimate}
        found |= {"peak": ledger.peak - resident, "operations": sorted(ledger.operations)}
        found |= {"most launches": ledger.launches.most_common(8), "most waits": ledger.waits.most_common(8)}
        found["inner waits"] = sum(count for line, count in ledger.waits.items() if not line.startswith(_OUTER))
        ledger.reset()
        model(torch.tensor(models.token_rows(config, 4, 32)).to(device))
        return found | {"forward launches": ledger.launches.total()}


def other_types(device):
    """Those of GGUF and MLX, from rounding to unpacking."""
    weight, inputs = torch.randn(2, 8, 256).to(device), torch.randn(2, 512, 256).to(device)
    compensation = plan_compensation(inputs.mT @ inputs, [*GGML_TYPES.values(), Affine(4, 64)])
    pretend.LEDGER.reset()
    for one in (*map(GGML_TYPES.get, ("Q3_K", "IQ4_XS", "Q4_K", "Q5_1", "IQ3_XXS", "IQ2_S", "IQ1_S")), Affine(4, 64)):
        values = Packed.of(ColumnRounder(one, compensation)(weight)).matrix().dequantize()
        assert (values - weight).norm() < max(0.3, 1.4 * 2**-one.bits) * weight.norm()
    return {"operations": sorted(pretend.LEDGER.operations)}


def moe(experts):
    shape = tiny.TEXT | tiny.ROUTED | {"num_hidden_layers": 1, "head_dim": 32}
    return tf.Qwen3MoeConfig(**shape, num_experts=experts)


def main():
    wide = tf.LlamaConfig(**tiny.TEXT | {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 1})
    with models.chosen_device("pretend") as device:
        found = {str(experts): counted(moe(experts), device) for experts in (4, 64)}
        with patch.object(scheme, "ACCELERATOR_PIECE", 1 << 15):  # as small beside these layers as beside real ones
            found["wide"] = counted(wide, device, count=1, length=16, evaluate=False)
        for count in (2, 8):
            found[f"{count} batches"] = counted(models.dense(1, True), device, count, batch_size=1, evaluate=False)
        found["kl"] = counted(moe(4), device, sensitivity="kl", rounding="imatrix", runtime="hf-mixq", evaluate=False)
        best = {"effort": "best", "target_bpw": 3, "written_samples": 0, "evaluate": False}
        found["best"] = counted(models.dense(1, True), device, 2, 8, **best)
        found["other types"] = other_types(device)
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
