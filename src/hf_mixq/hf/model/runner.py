"""Runs any decoder one block at a time, through its own forward pass."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, PreTrainedModel

from hf_mixq.hf.data.sample import extras_of, has_images
from hf_mixq.hf.internals import hollow_copy
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.dense import is_dense
from hf_mixq.hf.model.experts import are_too_large, layout_of
from hf_mixq.hf.model.hidden_states import (
    Call,
    HiddenStates,
    as_given,
    as_held,
    as_output,
    first_output,
    hidden_input,
    sharing_tensors,
)
from hf_mixq.hf.model.materialize import Materializer, unpacked, with_forward
from hf_mixq.hf.model.offload import compute_device, home_device, is_offloaded, read_tensor, reading_once
from hf_mixq.hf.model.prefetch import Prefetcher
from hf_mixq.hf.model.structure import ModelStructure, context_length, is_other_sense
from hf_mixq.hf.model.tasks import output_of, pooled
from hf_mixq.hf.nn.grouped import GroupedLinear
from hf_mixq.hf.nn.moe import InputScaledMoe, with_children
from hf_mixq.hf.nn.qlinear import PackedLinear
from hf_mixq.quant import Layer, Stack
from hf_mixq.utils.devices import free_bytes, size_of

BlockHandler = Callable[[int, tuple[Any, ...], dict[str, Any]], Any]
# In fp32 this is just under 32 MB. Above that size, the C library maps fresh pages for every tensor, which is slow.
_LOGITS_A_SLICE = 8_000_000
_LEAST_SLICE = 64
AMPLE = 6  # room is ample for a block's experts if this many working copies of them would fit
# cuDNN, torch's first choice on an H100, spends a tenth of a second on planning for each new length, so on each token.
_DECODING_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]


class Stop(Exception):
    """Ends a forward pass early, once a hook has what it came for. The hook may pass that on as the arguments."""


def until_stop(run: Callable[..., object], *args: object) -> tuple[Any, ...]:
    """Calls `run`, and returns the arguments of the `Stop` that ends it, if one does."""
    try:
        run(*args)
    except Stop as stop:
        return stop.args
    return ()


@dataclass(frozen=True)
class BlockSignature:
    outputs: int  # the length of the tuple that a block returns; 0 for a bare tensor
    streams_first: bool


class Runner:
    def __init__(
        self,
        model: PreTrainedModel,
        structure: ModelStructure,
        store: ActivationCache,
        prefetcher: Prefetcher | None = None,
    ) -> None:
        self.model = model
        self.structure = structure
        self.store = store
        self.blocks = list(model.get_submodule(structure.block_list).children())
        self.devices = [compute_device(block) for block in self.blocks]
        self.device = self.devices[0]
        self.dtype = torch.float32 if self.device.type == "cpu" else model.dtype
        self.offloaded = any(map(is_offloaded, self.blocks))
        # Whether each call of a block must first bring its weights over from the disk or from host memory.
        self.fetches_weights = self.offloaded or list(map(home_device, self.blocks)) != self.devices
        self.text_config = model.config.get_text_config()
        self.context = context_length(self.text_config)
        self.signature: BlockSignature | None = None
        self._prefetcher = prefetcher or Prefetcher({})
        self._streamed = {
            module: index
            for index, block in enumerate(self.blocks)
            for module in block.modules()
            if layout_of(module) and self._is_streamed(module, self.devices[index])
        }
        # The working copies of the block that is being held, by float type. Copies of this runner share them.
        self._held: dict[int, dict[torch.dtype, nn.Module]] = {}
        self._own_dtype = self.dtype

    @property
    def streams_experts(self) -> bool:
        return bool(self._streamed)

    def _is_streamed(self, experts: nn.Module, device: torch.device) -> bool:
        """Experts that are in memory already are copied whole if there is ample room, which is faster."""
        nbytes = self.dtype.itemsize * sum(parameter.numel() for parameter in experts.parameters())
        if not are_too_large(nbytes, size_of(device)):
            return False
        return self.fetches_weights or AMPLE * nbytes > free_bytes(device)

    def with_structure(self, structure: ModelStructure) -> "Runner":
        """Returns a runner of the same blocks in the same compute type, which knows other facts about their layers."""
        twin = copy.copy(self)
        twin.structure = structure
        return twin

    def materializer(self, index: int = 0) -> Materializer:
        """Returns a maker of working copies on a block's device. The modules around the blocks use the first's."""
        return Materializer(self.devices[index], self.dtype, dict.fromkeys(self._streamed, self.store))

    def open(self, index: int) -> nn.Module:
        self._prefetcher.after(index)
        held = self._held.get(index)
        if held is None:
            return self.materializer(index)(self.blocks[index])
        if self.dtype not in held:
            held[self.dtype] = self.materializer(index)(held.get(self._own_dtype, self.blocks[index]))
        return self.materializer(index)(held[self.dtype])

    @contextmanager
    def holding(self, index: int) -> Iterator[None]:
        """Within the `with`, all working copies of this block share one read and one conversion of its weights."""
        self._held[index] = {}
        try:
            with reading_once():
                yield
        finally:
            del self._held[index]

    @contextmanager
    def streaming_in_model(self) -> Iterator[None]:
        """Within the `with`, the model itself streams the experts that its working copies stream."""

        def run(experts: nn.Module, hidden: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
            materializer = self.materializer(self._streamed[experts])
            # If no weight lies on the GPU, accelerate runs the model on the CPU.
            args, kwargs = send_to_device(((hidden.to(self.dtype), *routing), named), materializer.device)
            return materializer(experts)(*args, **kwargs).to(hidden)

        with ExitStack() as changes:
            for parent in self.model.modules():
                for experts in filter(self._streamed.__contains__, parent.children()):
                    layout = layout_of(experts)
                    if layout and layout.scales_inputs:
                        routed = InputScaledMoe(parent)
                        del routed.experts
                        vars(routed)["experts"] = partial(run, experts)
                        changes.enter_context(patch.object(parent, "forward", routed.forward))
                    else:
                        changes.enter_context(patch.object(experts, "forward", partial(run, experts)))
            yield

    def has_room_for_blocks(self) -> bool:
        """Tells whether working copies of all blocks, with their layers unpacked, take at most half the free memory."""
        blocks = self.model.get_submodule(self.structure.block_list)
        weights = sum(parameter.numel() for parameter in blocks.parameters())
        weights += sum(layer.rows * layer.columns for layer in blocks.modules() if isinstance(layer, PackedLinear))
        return not self.fetches_weights and 2 * self.dtype.itemsize * weights <= min(map(free_bytes, set(self.devices)))

    def predicting(self, ids: Tensor) -> Tensor:
        """Returns a flat mask of the batch's tokens whose logits are ever read, which leaves out image tokens."""
        marks = [getattr(self.model.config, key, None) for key in ("image_token_id", "image_token_index")]
        marks = [mark for mark in marks if isinstance(mark, int) and extras_of(ids)]
        return ~torch.isin(ids.flatten(), torch.tensor(marks, dtype=torch.long))

    def module_of(self, block: nn.Module, layer: Layer) -> nn.Module:
        """Returns the module that holds a layer's weight, in a working copy of its block."""
        return block.get_submodule(self.structure.local_name(layer.module_name))

    def matmul_modules(self, block: nn.Module, layers: Sequence[Layer]) -> dict[Layer, nn.Module]:
        """Returns the modules of `layers` that compute a plain matrix product, by layer.

        A module that holds several layers, as one projection of all experts does, is listed under the first of them.
        """
        firsts: dict[nn.Module, Layer] = {}
        for layer in layers:
            firsts.setdefault(self.module_of(block, layer), layer)
        return {
            layer: module for module, layer in firsts.items() if isinstance(module, GroupedLinear) or is_dense(module)
        }

    def weight(self, block: nn.Module | None, stack: Stack) -> Tensor:
        """Returns a stack's weights, [..., rows, columns], from `block`, a working copy.

        For the embedding and the head, `block` is None, and the weights come from the model in its own dtype.
        """
        module = self.model.get_submodule(stack.module_name) if block is None else self.module_of(block, stack.first)
        return module.take(stack.indices) if isinstance(module, GroupedLinear) else read_tensor(module, "weight")

    def shell(self, replacements: Mapping[str, nn.Module] | None = None) -> "closing[ModelShell]":
        """Opens a working copy of everything around the blocks. It is large, so it is freed after the `with`."""
        return closing(ModelShell(self, replacements or {}))

    def enter(self, batches: Sequence[Tensor], replacements: Mapping[str, nn.Module] | None = None) -> HiddenStates:
        """Embeds batches of token ids, for a caller that has no other use for a shell."""
        with self.shell(replacements) as shell:
            return shell.enter(batches)


class ModelShell:
    """Runs the model with stand-ins for its blocks, to capture their arguments and turn their output into logits."""

    def __init__(self, runner: Runner, replacements: Mapping[str, nn.Module]) -> None:
        self.runner = runner
        self._handler: BlockHandler = self._live
        self._towers: list[str] = []
        self._replaced: dict[nn.Module, nn.Module] = {}
        model = runner.model
        structure = runner.structure
        materializer = runner.materializer()
        special = {block: self._stand_in(block, index) for index, block in enumerate(runner.blocks)}
        for name, module in model.named_modules():
            if name in replacements:
                special[module] = self._replaced[module] = materializer(replacements[name])
            elif is_other_sense(name):
                special[module] = module  # never called on text
                if not is_other_sense(name.rpartition(".")[0]):
                    self._towers.append(name)
            elif isinstance(module, nn.Embedding) and "embed_tokens" in name:
                if not (structure.tied and name == structure.embedding):
                    special[module] = materializer.lookup_only(module)
        self.model: Any = materializer(model, special)
        # Transformers takes a model's device and dtype from its first parameter, which might be in a module that was
        # not copied. This empty parameter comes first, and has the right ones.
        self.model.anchor = nn.Parameter(torch.empty(0, device=runner.device, dtype=runner.dtype), requires_grad=False)
        self.head = self.model.get_submodule(structure.head)
        self._opened: dict[int, nn.Module] = {}

    def _stand_in(self, block: nn.Module, index: int) -> nn.Module:
        # The stand-in keeps the block's children, since some models read settings from them.
        twin = with_children(hollow_copy(block), dict(block.named_children()))
        return with_forward(twin, lambda *args, **kwargs: self._handler(index, args, kwargs))

    def close(self) -> None:
        # The stand-ins refer back to this object, and a cycle would hold the copies until the collector runs.
        vars(self).clear()

    def run_block(self, block: nn.Module, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = self.runner.devices[index]
        if device == self.runner.device:
            return block(*args, **kwargs)
        stay = ["cache", "past_key_values", "shared_kv_states"]  # blocks write to these, so a copy won't do
        output = block(*send_to_device(args, device), **send_to_device(kwargs, device, skip_keys=stay))
        return send_to_device(output, self.runner.device)

    def _live(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block = self._opened.get(index) or self.runner.open(index)
        original = next(self.runner.blocks[index].parameters(), None)
        if (
            original is not None
            and original.device == self.runner.devices[index]
            and original.dtype == self.runner.dtype
        ):
            self._opened[index] = block  # it shares the model's weights, so keeping it costs nothing
        return self.run_block(block, index, args, kwargs)

    def forward(self, ids: Tensor, handler: BlockHandler) -> Tensor:
        """Runs the model's own forward pass, with `handler` called in place of each block."""
        self._handler = handler
        inputs = {"input_ids": ids.to(self.runner.device)}
        if extras := extras_of(ids):
            if extras.has_images:
                self.open_towers()
            for name, fetch in extras.inputs.items():
                tensor = fetch()
                inputs[name] = tensor.to(self.runner.device, self.runner.dtype if tensor.is_floating_point() else None)
        return output_of(self.model(**inputs, use_cache=False))

    def unpack_head(self) -> None:
        if isinstance(self.head, PackedLinear):
            self.head = unpacked(self.head, self.runner.dtype)
            self.model.set_submodule(self.runner.structure.head, self.head)

    def hold_blocks(self, opener: Callable[[int], nn.Module] | None = None) -> None:
        """Keeps unpacked working copies of all blocks, or `generate` would convert all weights for each token."""
        for index in range(self.runner.structure.depth):
            self._opened[index] = unpacked((opener or self.runner.open)(index), self.runner.dtype)

    def open_towers(self) -> None:
        while self._towers:
            name = self._towers.pop()
            tower = self.runner.model.get_submodule(name)
            self.model.set_submodule(name, self.runner.materializer()(tower, self._replaced))

    def _first_call(self, ids: Tensor) -> tuple[Any, ...]:
        """Runs the model up to the first block that it calls, and returns that block's index, args and kwargs."""

        def stop(*call: object) -> None:
            raise Stop(*call)

        return until_stop(self.forward, ids, stop)

    @property
    def signature(self) -> BlockSignature:
        if self.runner.signature is None:
            index, args, kwargs = self._first_call(torch.zeros(1, 2, dtype=torch.long))
            output = self.run_block(self.runner.open(index), index, args, kwargs)
            hidden = first_output(output)
            # The input is one text of two tokens, so (1, 2) marks the batch and token axes.
            streams_first = hidden.ndim == 4 and hidden.shape[1:3] == (1, 2) and hidden.shape[:2] != (1, 2)
            self.runner.signature = BlockSignature(0 if hidden is output else len(output), streams_first)
        return self.runner.signature

    def enter(self, batches: Sequence[Tensor]) -> HiddenStates:
        """Embeds batches of token ids, and captures what each block would be called with."""
        stream = HiddenStates(self.runner.store, [], [], [])
        for ids in batches:
            hidden, calls = self._capture(ids)
            stream.calls.append(sharing_tensors(calls, stream.calls[-1]) if stream else calls)
            stream.hidden.append(stream.store.put(hidden))
            stream.shared.append(copy.copy(calls[0].shared_state()))
        return stream

    def _capture(self, ids: Tensor) -> tuple[Tensor, list[Call]]:
        """Returns the first block's input, and each block's other arguments."""
        signature = self.signature
        depth = self.runner.structure.depth
        calls: dict[int, Call] = {}
        inputs: list[Tensor] = []  # copies of the first block's input and, with images, of the latest block's

        def capture(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if index <= max(calls, default=-1):
                raise ValueError(f"block {index} runs more than once")
            hidden = args[0] if args else kwargs.pop("hidden_states")
            held = as_held(hidden, signature.streams_first)
            added = None
            if not inputs:
                inputs.append(held.clone())
            elif has_images(ids):
                # A stand-in returns its input, so any change is image features that the model adds between blocks.
                change = held - inputs[-1]
                added = self.runner.store.put(change) if change.any() else None
                inputs[1:] = [held.clone()]
            calls[index] = Call(args[1:], kwargs, streams_first=signature.streams_first, added=added)
            if index == depth - 1:
                raise Stop
            return as_output(hidden, signature.outputs)

        until_stop(self.forward, ids, capture)
        skipped = Call((), {}, is_skipped=True)
        return inputs[0], [calls.get(index, skipped) for index in range(depth)]

    def embedded(self, ids: Tensor) -> Tensor:
        """Returns the first block's input, still attached to the graph, so that gradients can reach the towers."""
        _, args, kwargs = self._first_call(ids)
        return as_held(hidden_input(args, kwargs), self.signature.streams_first)

    def logits(self, hidden: Tensor, ids: Tensor | None = None) -> Tensor:
        """Returns fp32 logits for `hidden`, the last block's outputs as [tokens, hidden].

        To save memory, pass one of the ranges from `slices` at a time. A scoring model, though, needs a whole text and
        its `ids`, to find the token that it scores.
        """
        given = as_given(hidden.to(self.runner.device)[None], self.signature.streams_first)
        output = as_output(given, self.signature.outputs)
        ids = torch.zeros(1, len(hidden), dtype=torch.long) if ids is None else ids.view(1, -1)
        return self.forward(ids, lambda *_: output)[0].float()

    def outputs(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """Returns the embeddings or scores of a batch of whole texts, [batch, width]."""
        task = self.runner.structure.task
        pooling = self.runner.structure.pooling
        texts = zip(hidden, ids, strict=True)
        return torch.stack([pooled(self.logits(states, text_ids), task, pooling) for states, text_ids in texts])

    def slices(self, tokens: int) -> list[slice]:
        """Splits the tokens into runs whose logits take little memory, however large the vocabulary."""
        step = max(_LOGITS_A_SLICE // self.runner.text_config.vocab_size, _LEAST_SLICE)
        step = min(step if self.runner.device.type == "cpu" else 16 * step, self.runner.context or 1024, 1024)
        return [slice(start, min(start + step, tokens)) for start in range(0, tokens, step)]

    def generate(
        self, prompts: Sequence[Sequence[int]], length: int, choose: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """Returns [prompts, length] new tokens, each picked by `choose(step, logits)`. End-of-text doesn't stop it."""
        width = max(map(len, prompts))
        ids = torch.tensor([[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])

        def force(so_far: Tensor, logits: Tensor) -> Tensor:
            chosen = choose(so_far.shape[1] - width, logits)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

        self._handler = self._live
        if not self._opened and self.runner.device.type == "cpu" and self.runner.has_room_for_blocks():
            self.hold_blocks()
        self.model.generation_config = GenerationConfig(max_new_tokens=length, pad_token_id=0, use_cache=True)
        device = self.runner.device
        # The head gets the prompts' last hidden states as a strided view, for which torch may copy the head's weight
        # once for each prompt. A contiguous input avoids that.
        contiguous = self.head.register_forward_pre_hook(lambda _, args: (args[0].contiguous(), *args[1:]))
        with contiguous, sdpa_kernel(_DECODING_KERNELS):
            written = self.model.generate(
                input_ids=ids.to(device), attention_mask=mask.to(device), logits_processor=[force]
            )
        return written[:, width:].cpu()
