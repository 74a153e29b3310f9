"""Our allocation, rounded by auto-round's tuner."""

import contextlib
import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_mixq.hf.model.dense import is_dense
from hf_mixq.hf.model.materialize import Materializer
from hf_mixq.hf.model.replace import unfuse_experts
from hf_mixq.hf.model.runner import Runner
from hf_mixq.quant import Integer, QTensor, Scheme, Stack
from hf_mixq.quant.nearest import nearest
from hf_mixq.quant.scheme import Peaks
from hf_mixq.spec import MixqError, first_line
from hf_mixq.stages.rounding.results import Rounded
from hf_mixq.stages.rounding.rounders.rtn import ImatrixRounder
from hf_mixq.utils import ProcessGroup, preserved_randomness

ITERATIONS = 200
_GPU_BATCH = 8
_UNSUPPORTED = ("gemma4", "gemma4_text", "qwen3_5_moe_text")


class AutoRoundRounder(ImatrixRounder):
    """SignRound (Cheng et al., 2023), as auto-round implements it."""

    name = "autoround"
    takes_images = False
    _tuned: Mapping[str, QTensor] = {}

    @staticmethod
    def require_fit(runner: Runner, group: ProcessGroup) -> None:
        causes = {
            "needs the whole model in memory": runner.offloaded,
            "takes only models that predict tokens": not runner.structure.predicts_tokens,
            "runs in one process": group.size > 1,
            f"fails on {runner.model.config.model_type} models": runner.model.config.model_type in _UNSUPPORTED,
        }
        for cause, applies in causes.items():
            if applies:
                raise MixqError(f'auto-round\'s tuner {cause}. Use rounding="gptq".')

    def begin(self, embeddings: Rounded) -> None:
        assert self.inputs.measurement is not None
        self._tuned = _tune(self.runner, self.schemes, self.inputs.measurement.given, self.inputs.seed)

    def round_stack(self, stack: Stack, weight: Tensor, squares: Tensor | None, peaks: Peaks | None) -> QTensor:
        if stack.first.name not in self._tuned:
            return super().round_stack(stack, weight, squares, peaks)
        by_layer = [(self._tuned[name].codes, *self._tuned[name].params) for name in stack.names]
        codes, *params = (stack.join(list(tensors)) for tensors in zip(*by_layer, strict=True))
        return QTensor(self.schemes[stack.first.name], codes, tuple(params))


class _NoTokenizer:
    """auto-round insists on a tokenizer, but asks nothing of it when it is given token ids."""

    pad_token_id = eos_token_id = None


@preserved_randomness()
def _tune(runner: Runner, schemes: Mapping[str, Scheme], given: Sequence[Tensor], seed: int) -> dict[str, QTensor]:
    """Tunes the blocks' integer layers. The tuner has no ternary grid, and leaves the embedding and the head to us."""
    from auto_round import AutoRound

    model: Any = Materializer(torch.device("cpu"), runner.dtype)(runner.model)
    unfuse_experts(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # the tuner writes to the weights
    model.config = copy.deepcopy(model.config)
    vars(model.config).pop("quantization_config", None)
    vars(model).pop("hf_quantizer", None)
    blocks = f"{runner.structure.block_list}."
    tuned = {
        name: scheme for name, scheme in schemes.items() if name.startswith(blocks) and isinstance(scheme, Integer)
    }
    layers = {name: {"bits": 16} for name, module in model.named_modules() if is_dense(module)}
    layers |= {name: scheme.to_json() for name, scheme in tuned.items()}
    samples = [sample[None] for sample in given if len(sample) == len(given[0])]
    try:
        with torch.enable_grad(), contextlib.redirect_stdout(sys.stderr):
            AutoRound(
                model,
                tokenizer=_NoTokenizer(),
                layer_config=layers,
                dataset=samples,
                iters=ITERATIONS,
                nsamples=len(samples),
                seqlen=len(given[0]),
                batch_size=1 if runner.device.type == "cpu" else min(_GPU_BATCH, len(samples)),
                amp=runner.device.type != "cpu",
                enable_torch_compile=False,
                device_map=str(runner.device),
                low_cpu_mem_usage=False,
                seed=seed,
            ).quantize()
    except (Exception, SystemExit) as error:  # it raises anything, and calls sys.exit
        raise MixqError(f'auto-round\'s tuner failed ({first_line(error):.200}). Use rounding="gptq".') from error

    rounded = {}
    for name, scheme in tuned.items():
        layer = model.get_submodule(name)
        weight = layer.weight.detach().float().cpu()
        scales = layer.scale.detach().cpu().half().reshape(len(weight), -1)
        zeros = torch.full_like(scales, 2 ** (scheme.bits - 1)) if scheme.sym else layer.zp.cpu().half().view_as(scales)
        rounded[name] = nearest(weight, scheme, (scales, zeros))
    return rounded
