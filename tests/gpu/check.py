"""Compares an accelerator with the CPU, kernels with their plain versions, and offloaded with resident weights."""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from accelerate import cpu_offload
from transformers import AutoModelForCausalLM

import hf_mixq
from hf_mixq.hf.nn.qlinear import PackedMatrix
from tests.gpu import kernels, models
from tests.quality import gap, kl


def _quantized(model, config, work, toy, **more):
    settings = models.options(config, 4, 32 if toy else 256, tempfile.mkdtemp(dir=work), max_samples=4, **more)
    return hf_mixq.quantize(model, settings)


def against_the_cpu(config, device, work, toy):
    folder = models.write(config, work / "float", device)
    ours, theirs = (_quantized(models.load(folder, place), config, work, toy) for place in (device, "cpu"))
    assert 0.8 < kl(ours) / kl(theirs) < 1.25, f"KL {kl(ours):.3g}, but {kl(theirs):.3g} on the CPU"
    ours.save_pretrained(work / "packed")
    ids = torch.tensor(models.token_rows(config, 2, 32, seed=2))
    with torch.no_grad():
        apart = gap(ours(ids.to(device)).logits, hf_mixq.load(work / "packed")(ids).logits)
    assert apart < 0.05, f"the packed model's logits differ by {apart:.1%} from those on the CPU"
    return f"KL {kl(ours):.3g} against {kl(theirs):.3g}; logits within {apart:.2%}"


def offloaded_against_resident(config, device, work, toy):
    folder = models.write(config, work / "float", device)
    resident = _quantized(models.load(folder, device), config, work, toy, evaluate=False)
    plain = {"experts_implementation": "eager"} if device.type == "pretend" else {}
    offloaded = cpu_offload(AutoModelForCausalLM.from_pretrained(folder, **plain), device)
    offloaded = _quantized(offloaded, config, work, toy, evaluate=False)
    packed = {name: module for name, module in resident.named_modules() if isinstance(module, PackedMatrix)}
    for name, module in packed.items():
        theirs = offloaded.get_submodule(name).parts()
        assert all(part.cpu().equal(theirs[key].cpu()) for key, part in module.parts().items()), f"{name} differs"
    assert packed
    return f"{len(packed)} layers have the same bytes"


def main():
    models.add_arguments(parser := argparse.ArgumentParser(description=__doc__))
    args, failures = parser.parse_args(), 0
    with models.chosen_device(args.device) as device:
        # A CPU would take too long over all 512 experts.
        few, all_ = (4, 8) if args.toy else (32, 512)
        checks = {
            "kernels": lambda *_: kernels.compare(device, args.toy),
            "dense, against the CPU": lambda *rest: against_the_cpu(models.dense(1, args.toy), *rest),
            "experts, against the CPU": lambda *rest: against_the_cpu(models.sparse(few, args.toy), *rest),
            "dense, offloaded": lambda *rest: offloaded_against_resident(models.dense(2, args.toy), *rest),
            "experts, offloaded": lambda *rest: offloaded_against_resident(models.sparse(all_, args.toy), *rest),
        }
        for name, check in checks.items():
            start = time.perf_counter()
            try:
                with tempfile.TemporaryDirectory() as work:
                    outcome = f"ok: {check(device, Path(work), args.toy)}"
            except Exception:  # the other checks still have something to tell
                outcome, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
            print(f"{name} ({time.perf_counter() - start:.0f} s) {outcome}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
