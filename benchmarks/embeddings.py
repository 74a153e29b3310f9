"""An embedding model's cosine error against round-to-nearest, as sentence-transformers itself computes it."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModel

from hf_mixq import MixedQuantConfig
from hf_mixq.stages.evaluation.metrics import compare_embeddings

RUNS = {
    "hf-mixq": {"target_bpw": 4.5},
    "round-to-nearest, mixed by hf-mixq": {"target_bpw": 4.5, "rounding": "rtn"},
    "round-to-nearest, 4 bits in groups of 32": {
        "target_bpw": 4.7,
        "rounding": "rtn",
        "overrides": {"layer.*": "4:32"},
    },
}


def embeddings(name: str, texts: list[str]) -> torch.Tensor:
    model = SentenceTransformer(name, device="cpu")
    torch.nn.Module.float(model[0].auto_model)
    return model.encode(texts, convert_to_tensor=True, normalize_embeddings=True).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="held-out text, a paragraph a line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--count", type=int, default=500)
    args = parser.parse_args()
    lines = [line.strip() for line in args.text.read_text("utf-8").splitlines() if len(line.split()) >= 20]
    texts = lines[:: max(len(lines) // args.count, 1)][: args.count]
    reference = embeddings(args.model, texts)
    for run, options in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            config = MixedQuantConfig(runtime="transformers", **options)
            model = AutoModel.from_pretrained(args.model, quantization_config=config)
            model.save_pretrained(folder)
            found, outcome = compare_embeddings(reference, embeddings(folder, texts)), model.hf_quantizer.outcome
        own = {"bpw": outcome.summary["bpw"], "reported": outcome.summary["quality"]["mean_cosine_similarity"]}
        print(json.dumps({"run": run, **own, **found, "seconds": round(sum(outcome.seconds.values()))}), flush=True)


if __name__ == "__main__":
    main()
