"""Quantizes a model that is loaded already."""

import sys

from transformers import PreTrainedModel

from hf_mixq.api.pipeline import Request, run
from hf_mixq.hf.sources.live import live_source
from hf_mixq.hf.sources.origin import WeightSource
from hf_mixq.publish.terminal import summary_rows, table
from hf_mixq.spec import Options, resolve
from hf_mixq.stages.rounding.results import ResumeState


def quantize(
    model: PreTrainedModel, config: Options | None = None, *, source: WeightSource | None = None
) -> PreTrainedModel:
    """Quantize a loaded model in place, within the budget of `config`. If anything fails, the model stays float.

    Args:
        model: A float language model. It may have been edited, fine-tuned or merged since it was loaded.
        config: The budget and the other options; by default 4.5 bits per weight for vLLM. A model with no folder
            behind it needs `tokenizer=`.
        source: For hf-mixq's own entry points, which know that the model is fresh from its files. Leave it out.

    Returns:
        `model`, with packed layers, ready for `save_pretrained`.

    Raises:
        MixqError: The model or an option can't be used. The message names the way out.

    Example:
        >>> model = hf_mixq.quantize(trained.merge_and_unload(), MixedQuantConfig(target_bpw=4.5))
        >>> model.save_pretrained("quantized")
    """
    settings = resolve(Options() if config is None else config)
    with ResumeState() as resume:
        result = run(model, source or live_source(model), Request(settings, resume))
        result.install()
    if result.model.group.is_main:
        print(table(summary_rows(result.outcome.summary)), file=sys.stderr)
    return model
