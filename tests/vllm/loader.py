"""Loads checkpoints with vLLM's model classes, a rank at a time. It runs in vLLM's environment: `loader.py`.

Each line of its input is a job in JSON. It saves what that rank holds in the job's `result` file, and prints a line.
"""

import importlib
import json
import os
import sys
import traceback

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    TORCHDYNAMO_DISABLE="1",
    VLLM_LOGGING_LEVEL="ERROR",
)

import kernel_inputs
import pretend_cuda
import torch

DTYPE = torch.float16  # that of the scales, so that weights can be compared exactly
SLOW_IMPORTS = (
    "model_loader",
    "layers.quantization.inc",
    "models.transformers",
    "models.qwen3_5",
    "models.deepseek_v2",
)


def configure(job):
    from vllm import config

    config.model._FLOAT16_NOT_SUPPORTED_MODELS.clear()  # nothing is computed here
    model = config.ModelConfig(
        job["folder"], dtype=DTYPE, enforce_eager=True, max_model_len=job["context"] or 128, skip_tokenizer_init=True
    )
    parallel = config.ParallelConfig(tensor_parallel_size=job["ranks"], distributed_executor_backend="mp")
    window = (
        None if getattr(model.hf_text_config, "layer_types", None) else model.get_sliding_window()
    )  # as `vllm serve`
    speculative = None
    if job["mtp"]:
        speculative = config.SpeculativeConfig(
            method="mtp", num_speculative_tokens=1, target_model_config=model, target_parallel_config=parallel
        )
    return config.VllmConfig(
        model_config=model,
        parallel_config=parallel,
        device_config=config.DeviceConfig("cpu"),
        speculative_config=speculative,
        cache_config=config.CacheConfig(cache_dtype=job["cache"], sliding_window=window),
    )


def load(settings, model_config):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(DTYPE), set_current_vllm_config(settings), torch.no_grad():
        model = initialize_model(settings, model_config=model_config)
        for name, parameter in model.named_parameters():  # so that whatever is left unloaded shows
            if not name.endswith(("w13_bias", "w2_bias")):  # Marlin's experts have zeros there if the model has none
                parameter.data.fill_(torch.nan if parameter.is_floating_point() else 85)
        get_model_loader(settings.load_config).load_weights(model, model_config)
        return kernel_inputs.read(model)


def cache_bytes(settings):
    """What one sequence of the whole context takes. It needs no weights."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    with set_default_torch_dtype(DTYPE), set_current_vllm_config(settings):
        initialize_model(settings)
        current_platform.update_block_size_for_backend(settings)
        return sum(layer.max_memory_usage_bytes(settings) for layer in get_kv_cache_layer_configs(settings).values())


def run(job):
    pretend_cuda.become(job["rank"], job["ranks"], job["capability"])
    settings = configure(job)
    if job["context"]:
        return {"weights": {}, "kernels": {}, "scales": {}, "cache_bytes": cache_bytes(settings)}
    weights, kernels, scales = load(settings, settings.model_config)
    if job["mtp"]:  # second, as in a server: both models read one quantization config, and the first one edits it
        draft, *_ = load(settings, settings.speculative_config.draft_model_config)
        weights |= {f"draft.{name}": weight for name, weight in draft.items()}
    return {"weights": weights, "kernels": kernels, "scales": scales}


def attempt(job):
    try:
        return run(job)
    except Exception:
        return {"error": traceback.format_exc()}


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM prints too
    pretend_cuda.install()
    for name in SLOW_IMPORTS:
        importlib.import_module(f"vllm.model_executor.{name}")
    for job in map(json.loads, sys.stdin):
        if not (child := os.fork()):  # it shares the imports, and keeps one job's state away from the next
            torch.save(attempt(job), job["result"])
            os._exit(0)
        print(os.waitpid(child, 0)[1], file=replies, flush=True)


if __name__ == "__main__":
    main()
