"""Tells generative, embedding and scoring models apart, and extracts the output of each kind."""

import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from hf_mixq.spec import MixqError

KINDS = "hf-mixq quantizes causal language models, and models for text embeddings or sequence classification."
_POOLINGS = {
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
}


class Task(StrEnum):
    """Says what a model outputs, which decides how its errors are weighed and reported."""

    TEXT = "text"  # the next token's logits
    EMBEDDING = "embedding"  # a vector for a whole text
    SCORE = "score"  # one or a few numbers for a text or a pair: rerankers, reward models, classifiers


def is_encoder(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


def task_of(model: PreTrainedModel) -> Task:
    if not model.config.is_encoder_decoder and model.main_input_name == "input_ids":
        if model.get_output_embeddings() is not None and model.can_generate():
            return Task.TEXT
        if type(model).__name__.endswith("ForSequenceClassification"):
            return Task.SCORE
        if model.base_model is model and model.get_output_embeddings() is None:
            return Task.EMBEDDING
    raise MixqError(
        f"The model is a {type(model).__name__}. {KINDS} Load it with AutoModelForCausalLM, "
        "AutoModelForImageTextToText, AutoModel or AutoModelForSequenceClassification."
    )


def output_of(result: Any) -> Tensor:
    """Returns the logits, or else the last hidden states, as [batch, tokens, width].

    A classifier's scores, which are for a whole text, come back as [batch, 1, labels].
    """
    output = result.last_hidden_state if getattr(result, "logits", None) is None else result.logits
    return output[:, None] if output.ndim == 2 else output


def pooling_of(config: PreTrainedConfig, side_files: Mapping[str, bytes]) -> str:
    """Reads the pooling from sentence-transformers' files.

    Without them, it is the mean for an encoder and the last token for a decoder.
    """
    chosen = []
    for name in (name for name in side_files if name.endswith("Pooling/config.json")):
        try:
            settings = json.loads(side_files[name])
            chosen += [f"{key} {value}" for key, value in settings.items() if key.startswith("pooling_mode") and value]
        except (AttributeError, ValueError) as error:
            raise MixqError(f"{name} of the model is no JSON object. Copy or download it again.") from error
    default = "mean" if is_encoder(config) else "lasttoken"
    return next((mode for mode in _POOLINGS for setting in chosen if mode in setting), default)


def pooled(outputs: Tensor, task: Task, pooling: str) -> Tensor:
    """Returns one text's scores, or its embedding at unit length."""
    return outputs[0] if task == Task.SCORE else F.normalize(_POOLINGS[pooling](outputs), dim=-1)
