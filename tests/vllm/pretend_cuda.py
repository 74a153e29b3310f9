"""Makes vLLM's CUDA build believe that it is one rank on a GPU, while its tensors stay on the CPU.

Only what asks a driver, a compiled library or another process is replaced. Call `install` before importing vLLM.
"""

import importlib.abc
import importlib.machinery
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

# Transformers must find out that there is no torchvision before vLLM, which imports it regardless, gets a blank one.
import transformers.video_processing_utils  # noqa: F401

COMPILED = (
    "humming.ops.bench",
    "torchvision",
    "vllm._C",
    "vllm._deep",
    "vllm._flash",
    "vllm._moe_C",
    "vllm._qutlass",
    "vllm.cumem",
    "vllm.spinloop",
    "vllm.third_party.deep_gemm",
    "vllm.vllm_flash_attn",
)
gpu = SimpleNamespace(major=8, minor=0)


class BlankModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith(COMPILED) else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        """A blank module has no code."""


def _replace_platform():
    from vllm import platforms
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

    def answer(value):
        return classmethod(lambda *_, **__: value)

    class PretendCuda(Platform):
        _enum = PlatformEnum.CUDA
        device_name = device_type = "cpu"
        dispatch_key = "CPU"
        supported_dtypes = (torch.bfloat16, torch.float16, torch.float32)
        get_device_name = answer("pretend")
        device_count = answer(8)
        num_compute_units = answer(100)
        get_device_total_memory = answer(80 << 30)
        is_pin_memory_available = answer(False)
        current_device = answer(torch.device("cpu"))
        get_mla_prefill_backend_cls = answer(MagicMock())

        @classmethod
        def get_device_capability(cls, device_id=0):
            return DeviceCapability(gpu.major, gpu.minor)

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, *_, **__):
            from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend

            return (Backend.TRITON_MLA if attn_selector_config.use_mla else Backend.TRITON_ATTN).get_path()

    platforms._current_platform = PretendCuda()


def _replace_driver():
    import humming.device

    def describe(index):
        version = 10 * gpu.major + gpu.minor
        return MagicMock(sm_version=version, sm_major=gpu.major, sm_minor=gpu.minor, is_ppu=False, sm_count=100)

    humming.device._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=describe)
    torch.cuda.current_device = lambda: 0
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: -1


def install():
    sys.meta_path.insert(0, BlankModules())
    _replace_platform()
    torch.cuda.Stream = torch.cuda.Event = MagicMock()
    torch.ops._C, torch.ops._moe_C = MagicMock(), MagicMock()
    torch.library.register_fake = lambda *_, **__: lambda function: function

    from vllm.model_executor.models import registry

    # vLLM would inspect each model class in a new interpreter, where none of this holds.
    registry._LazyRegisteredModel.inspect_model_cls = lambda self: registry._ModelInfo.from_model_cls(
        self.load_model_cls()
    )
    import vllm.model_executor.layers.quantization.humming  # noqa: F401 (it must see that there is no GPU yet)

    _replace_driver()


def become(rank, ranks, capability):
    """From now on this process is `rank` of `ranks` GPUs. `capability` is 80 for an A100, and 90 for an H100."""
    from vllm.distributed import parallel_state

    def group(rank, size):
        members = MagicMock(world_size=size, rank=rank, rank_in_group=rank, device="cpu")
        members.is_first_rank, members.is_last_rank = rank == 0, rank == size - 1
        members.device_group.size.return_value, members.device_group.rank.return_value = size, rank
        return members

    gpu.major, gpu.minor = divmod(capability, 10)
    parallel_state._TP = parallel_state._EP = group(rank, ranks)
    parallel_state._PP = parallel_state._DP = parallel_state._DCP = parallel_state._PCP = group(0, 1)
