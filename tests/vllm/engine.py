"""Scores prompts in vLLM. It runs in vLLM's own environment: `engine.py JOBS.json RESULTS.json`."""

import json
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    TORCHDYNAMO_DISABLE="1",  # even an eager engine compiles parts of its sampler, which takes longer than the test
)

import vllm.v1.worker.cpu_worker  # noqa: F401 (slow to import, so it is done once for all jobs)
from vllm import LLM, SamplingParams


def score(job):
    kernels = set()
    if job["replace_kernels"]:
        import stand_ins

        kernels = stand_ins.install()
    engine = LLM(
        job["folder"],
        dtype="float16",
        enforce_eager=True,
        max_model_len=128,
        max_num_seqs=1,
        max_num_batched_tokens=128,
        kv_cache_memory_bytes=256 << 20,
        gpu_memory_utilization=0.1,
        distributed_executor_backend="uni",
    )
    settings = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    (output,) = engine.generate({"prompt_token_ids": job["tokens"]}, settings, use_tqdm=False)
    scores = [found[token].logprob for token, found in zip(job["tokens"][1:], output.prompt_logprobs[1:], strict=True)]
    return {"log_probabilities": scores, "kernels": sorted(kernels)}


def attempt(job):
    try:
        return score(job)
    except Exception:
        return {"error": traceback.format_exc()}


def main(jobs, results):
    found = {}
    for name, job in json.loads(Path(jobs).read_text()).items():
        # A fork shares the imports, and keeps one job's engine and replaced kernels away from the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            found[name] = child.submit(attempt, job).result()
    Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
