"""Scores any checkpoint against its base on several held-out texts, the same way for every tool."""

import functools
import time
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_mixq
from hf_mixq.formats import open_checkpoint
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.tokenize import dataset_samples
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import find_structure, outline
from hf_mixq.hf.model.variant import Variant
from hf_mixq.stages.evaluation.data import HeldOut
from hf_mixq.stages.evaluation.reference import Reference
from hf_mixq.utils.cpu_matmul import fast_matmuls

LENGTH = 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Scorer:
    def __init__(self, base: str, texts: dict[str, Path], rows: int) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).to(DEVICE)
        self.encoder = Encoder(AutoTokenizer.from_pretrained(base), self.model.config.vocab_size)
        self.texts = {name: HeldOut(name, False, self.rows(path, rows), ()) for name, path in texts.items()}
        self.references: dict[str, Reference] = {}

    def rows(self, path: Path, count: int) -> list[torch.Tensor]:
        """JSON Lines are packed from the top. One long text is sampled at even steps, so that no part dominates."""
        if path.suffix == ".jsonl":
            return list(dataset_samples(path, replace(self.encoder, length=LENGTH), column=None, most=count))
        text = path.read_text(encoding="utf-8")
        pieces = (text[start : start + 10 * LENGTH] for start in range(0, len(text), len(text) // count)[:count])
        return [torch.tensor(self.encoder.tokenizer(piece)["input_ids"][:LENGTH]) for piece in pieces]

    @torch.no_grad()
    @fast_matmuls()
    def forward_seconds(self, rows: list[torch.Tensor]) -> float:
        """One float forward pass over the rows: the unit for how far a run is from the limit."""
        start = time.perf_counter()
        for batch in torch.stack(rows).split(2 if DEVICE == "cpu" else 16):
            self.model(batch.to(DEVICE), use_cache=False).logits[0, 0, 0].item()  # waits for a GPU to finish
        return time.perf_counter() - start

    @torch.no_grad()
    @fast_matmuls()
    def score(self, folder: Path) -> dict:
        floats = Runner(self.model, find_structure(self.model), ActivationCache())
        self.references = self.references or {name: Reference(floats, text) for name, text in self.texts.items()}
        if folder.suffix == ".gguf":  # the gguf package decodes it, whoever wrote it
            candidate = open_checkpoint(folder).in_base(floats, "the model")
            candidate = replace(candidate, opener=functools.cache(candidate.opener))
        else:
            model = hf_mixq.load(folder, device_map=DEVICE)
            candidate = Variant(Runner(model, outline(model), floats.store))
        found = {name: reference.judge(candidate) for name, reference in self.references.items()}
        first = next(iter(found.values()))
        return {
            "bytes": sum(path.stat().st_size for path in folder.glob("*.safetensors")),
            "kl": {name: round(quality["mean_kl_divergence"], 5) for name, quality in found.items()},
            "perplexity": round(first["candidate_perplexity"], 3),
            "float_perplexity": round(first["reference_perplexity"], 3),
        }
