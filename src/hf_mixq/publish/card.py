"""The model card, with lm-eval's scores."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import yaml
from huggingface_hub import ModelCardData

from hf_mixq.formats.common.format import Format
from hf_mixq.hf.model.structure import is_tower
from hf_mixq.hf.sources.side_files import CARD, licence_names
from hf_mixq.hf.sources.tokenizers import has_template
from hf_mixq.publish.card_merge import (
    BEGIN,
    END,
    SCORES_SOURCE,
    edit_ours,
    facts,
    join_card,
    mark,
    split_card,
    with_generated,
    with_section,
    without_scores,
)
from hf_mixq.publish.memory import both_sides, memory_text, placement_rows
from hf_mixq.publish.quality import (
    as_text,
    beside_uniform,
    is_uniform_within_noise,
    loses_to_uniform,
    output_figures,
    score_rows,
    table,
)
from hf_mixq.quant import QuantizedModel
from hf_mixq.spec import Summary, format_size
from hf_mixq.spec.names import UNIFORM_PRESETS
from hf_mixq.spec.reports import TaskScore

PICTURE = "bits.png"
_UNMEASURED = "Quality was not measured. `hf-mixq eval` measures it.\n"
_LONGEST_PROMPT = 4000
_INHERITED = ("license", "license_name", "license_link", "language")
_CLASSES = {  # by task: the Transformers class, and the Hub's pipeline tag
    "text": ("AutoModelForCausalLM", "text-generation"),
    "multimodal": ("AutoModelForImageTextToText", "image-text-to-text"),
    "embedding": ("AutoModel", "feature-extraction"),
    "score": ("AutoModelForSequenceClassification", "text-classification"),
}
_HERE = Path(__file__).parent
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([_HERE, _HERE.with_name("formats")]), keep_trailing_newline=True
)


def render_card(model: QuantizedModel, format: Format, side_files: Mapping[str, bytes]) -> str:
    """Writes the card. `side_files` may hold the base model's card, whose licence and languages carry over."""
    assert model.reports is not None
    summary = model.reports.summary
    base_card = side_files.get(CARD, b"").decode(errors="replace")
    base = split_card(base_card, yaml.BaseLoader)[0]
    needs = summary["requirements"]
    task = summary["task"]
    is_multimodal = "text_config" in model.config and any(map(is_tower, model.floats))
    auto_class, pipeline = _CLASSES["multimodal" if is_multimodal and task == "text" else task]
    is_sentence_transformer = task == "embedding" and "modules.json" in format.side_files(side_files)
    keeps_base_tag = task != "text" and base.get("pipeline_tag") in ("sentence-similarity", "text-ranking")
    metadata = ModelCardData(
        **inherited_metadata(base_card),
        **_lineage(summary),
        library_name=_library(format, needs["runtimes"], is_sentence_transformer),
        pipeline_tag=base["pipeline_tag"] if keeps_base_tag else pipeline,
        tags=["hf-mixq", "mixed-precision", "quantized", *format.tags, *{"vllm"}.intersection(needs["runtimes"])],
    ).to_dict()
    text = _TEMPLATES.get_template("card.md.jinja").render(
        begin=BEGIN,
        end=END,
        marks=" ".join(map(mark, facts(metadata))),
        picture=PICTURE,
        served=summary.get("serving"),
        memory_text=memory_text,
        both_sides=both_sides,
        placement_rows=placement_rows,
        uniform_presets=UNIFORM_PRESETS,
        text=as_text,
        size=format_size,
        linked=_linked,
        fenced=_fenced,
        summary=summary,
        quality=_quality(summary),
        needs=needs,
        format=format,
        coverage=model.reports.imatrix,
        licences=licence_names(side_files),
        # A shell reads `<!''--` as `<!--`, but written this way the command can't imitate our markers in the card.
        command=summary["command"].replace("<!--", "<!''--"),
        prompt_format=(summary.get("prompt_format") or "")[:_LONGEST_PROMPT].replace("<!-- hf-mixq", "<!--hf-mixq"),
        auto_class=auto_class,
        is_sentence_transformer=is_sentence_transformer,
        has_chat_template=has_template(side_files),
        trust=", trust_remote_code=True" if summary["remote_code"] else "",
    )
    return with_scores(join_card(metadata, re.sub(r"\n{3,}", "\n\n", text)), summary)


def inherited_metadata(base_card: str) -> dict[str, Any]:
    # BaseLoader reads every value as a string. Otherwise YAML would turn `no`, the code for Norwegian, into False.
    base = split_card(base_card, yaml.BaseLoader)[0]
    if re.match(r"[/~\\]|\.\.|[A-Za-z]:[/\\]|file:", str(base.get("license_link"))):  # a path on the user's machine
        del base["license_link"]
    return {key: base[key] for key in _INHERITED if _is_plain(base.get(key))}


def _is_on_hub(name: str) -> bool:
    """Tells a Hub id from a local model's name, which is only the last part of its path."""
    return "/" in name


def _linked(name: str) -> str:
    return f"[{as_text(name)}](https://huggingface.co/{quote(name)})" if _is_on_hub(name) else as_text(name)


def _lineage(summary: Summary) -> dict[str, Any]:
    """Returns the card's `base_model` and `base_model_relation`, which must name a model on the Hub.

    That is the model that was quantized, if it is on the Hub. If it is a local adapter that was merged into a model
    from the Hub, the checkpoint is listed as a fine-tune of that model.
    """
    if _is_on_hub(summary["base_model"]):
        return {"base_model": summary["base_model"], "base_model_relation": "quantized"}
    merged = summary.get("merged_into")
    if merged and _is_on_hub(merged["name"]):
        return {"base_model": merged["name"], "base_model_relation": "finetune"}
    return {}


def _library(format: Format, runtimes: Sequence[str], is_sentence_transformer: bool) -> str:
    """Chooses the card's `library_name`.

    The Hub shows every visitor that library's default code for loading a model, so a library is named only if that code
    loads this checkpoint correctly.
    """
    if format.library:
        return format.library
    if "transformers" in runtimes and format.loads_plainly:
        return "sentence-transformers" if is_sentence_transformer else "transformers"
    return "vllm" if "vllm" in runtimes else "hf-mixq"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.removesuffix(chr(10))}\n{fence}"


def _quality(summary: Summary) -> str:
    quality = summary["quality"]
    if not quality:
        return _UNMEASURED
    text = _TEMPLATES.get_template("quality.md.jinja").render(
        summary=summary,
        quality=quality,
        text=as_text,
        output_figures=output_figures(quality),
        quality_table=table(beside_uniform(summary)),
        loses=loses_to_uniform(summary),
        is_noise=is_uniform_within_noise(summary),
    )
    return re.sub(r"\n{3,}", "\n\n", text)


def with_quality(card: str, summary: Summary) -> str:
    """Adds the measured quality, if the card says that none was measured."""
    return edit_ours(card, lambda ours: ours.replace(_UNMEASURED, _quality(summary), 1))


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(item, str) and item not in ("null", "~") for item in items)


def with_scores(card: str, summary: Summary) -> str:
    scores = summary.get("tasks")
    if not scores:
        return card
    lines = table(score_rows({"This checkpoint": scores}, as_text))
    plain = list(dict.fromkeys(as_text(score["task"]) for score in scores if not score.get("chat_template")))
    template = "without the chat template"
    if any(score.get("chat_template") for score in scores):
        template = "with the chat template" + (f", except for {', '.join(plain)}" if plain else "")
    method = f"By lm-evaluation-harness, {template}. The errors are standard errors."
    card = with_section(card, "tasks", f"## Tasks\n\n{lines}\n\n{method}")
    metadata, body = split_card(card)
    name = f"{summary['base_model'].split('/')[-1]}, {summary['bpw']:.2f} bpw"
    results = _results(scores)
    listed = without_scores(metadata).get("model-index")
    # The Hub reads only the first entry of the model-index, so if the user has one, our scores are added to it.
    if isinstance(listed, list) and listed and isinstance(listed[0], dict):
        joined = listed[0] | {"results": [*(listed[0].get("results") or ()), *results]}
        return join_card(metadata | {"model-index": [joined, *listed[1:]]}, body)
    return with_generated(card, "model-index", [{"name": name, "results": results}])


def _results(scores: Sequence[TaskScore]) -> list[dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {}
    for score in scores:
        result = {
            "task": {"type": "text-generation"},
            "dataset": {"name": score["task"], "type": score["dataset"], "args": {"num_few_shot": score["shots"]}},
            "metrics": [],
            "source": {"name": SCORES_SOURCE, "url": "https://github.com/EleutherAI/lm-evaluation-harness"},
        }
        metrics = results.setdefault(score["task"], result)["metrics"]
        kind = score["metric"].replace(", ", "_")
        metrics.append({"type": kind, "value": score["value"]})
        if score["stderr"] is not None:
            metrics.append({"type": f"{kind}_stderr", "value": score["stderr"]})
    return list(results.values())
