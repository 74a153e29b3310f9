"""Run as a script: loads checkpoints in stock Transformers, without hf-mixq, and saves their logits."""

import gc
import json
import os
import sys
import traceback


def load(folder, loader):
    model, info = getattr(transformers, loader).from_pretrained(folder, output_loading_info=True, dtype=torch.float16)
    problems = sorted(str(item) for found in info.values() for item in found)
    torch.nn.Module.float(model)  # auto-round forces half precision, whose noise would hide small faults
    with torch.no_grad():
        return {"problems": problems, "logits": model(input_ids=torch.arange(5, 45)[None]).logits}


if __name__ == "__main__":
    gc.disable()  # it only slows the imports
    import auto_round.inference.convert_model  # noqa: F401 (imported once, before the forks)
    import torch
    import transformers

    gc.freeze()

    for folder, loader in json.loads(sys.argv[1]):
        # Loading a quantized MoE changes a global name mapping, so each checkpoint gets its own process.
        if os.fork() == 0:
            try:
                result = load(folder, loader)
            except Exception:
                result = {"problems": [traceback.format_exc()]}
            assert "hf_mixq" not in sys.modules
            torch.save(result, f"{folder}.pt")
            os._exit(0)
        os.wait()
