"""Run as a script: opens checkpoints in mlx-lm or in Transformers, without hf-mixq, and saves their logits."""

import gc
import json
import subprocess
import sys
import traceback

import numpy as np
import torch
from packaging.version import Version

IDS = torch.arange(5, 45)[None]


def in_mlx(folder, dtype):
    import mlx.core as mx
    from mlx_lm import load

    model, _ = load(folder)
    if dtype == "float32":
        model.set_dtype(mx.float32)
    logits = model(mx.array(IDS.numpy()))
    return {"problems": [], "logits": torch.tensor(np.array(logits.astype(mx.float32))), "dtype": str(logits.dtype)}


def in_transformers(folder, dtype, auto_class=None, in_fp32=False, **options):
    import transformers

    opener = transformers.AutoModelForCausalLM
    if hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config"):
        opener = transformers.AutoModelForImageTextToText
    opener = getattr(transformers, auto_class) if auto_class else opener
    model, info = opener.from_pretrained(folder, output_loading_info=True, dtype=dtype, **options)
    if dtype != "auto" and Version(transformers.__version__) < Version("5.27"):
        torch.nn.Module.to(model, getattr(torch, dtype))  # it leaves the tensors that it renames in their stored type
    if in_fp32:  # auto-round forces half precision, which is slow on a CPU and hides small faults
        torch.nn.Module.float(model)
    with torch.no_grad():
        logits = model(input_ids=IDS.to(model.device)).logits.float().cpu()
    return {"problems": sorted(str(item) for found in info.values() for item in found), "logits": logits}


def open_all(loader, jobs, **options):
    """`jobs` gives each case's folder, float type and maybe class. One process opens all, as imports are slow."""
    listed = [(f"{folder}.{'.'.join(how)}.pt", str(folder), *how) for folder, *how in jobs.values()]
    command = [sys.executable, __file__, loader, json.dumps(listed), json.dumps(options)]
    subprocess.run(command, check=True, capture_output=True)
    return {case: torch.load(file) for case, (file, *_) in zip(jobs, listed, strict=True)}


if __name__ == "__main__":
    gc.disable()  # it only slows the imports
    for file, *job in json.loads(sys.argv[2]):
        gc.freeze()
        try:
            result = {"mlx": in_mlx, "transformers": in_transformers}[sys.argv[1]](*job, **json.loads(sys.argv[3]))
        except Exception:
            result = {"problems": [traceback.format_exc()]}
        assert "hf_mixq" not in sys.modules
        torch.save(result, file)
