"""`python -m tests.sweep [MODEL_TYPE ...]`. Without types it tries them all, and rewrites docs/families.md's table."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

import transformers

from hf_mixq.formats import FORMATS
from tests.sweep import judge
from tests.sweep.shapes import model_types

DOC = Path(__file__).parents[2] / "docs/families.md"
MARK = "<!-- `make test-families` writes what follows. -->"


def one(model_type):
    with tempfile.TemporaryDirectory() as root:
        findings = judge.judge(model_type, Path(root))
    for runtime, finding in findings.items():
        print(f"{model_type:26} {runtime:8} {finding.verdict:10} {finding.detail:.300}", flush=True)
    return findings


def table(results):
    rows = defaultdict(list)
    for model_type, findings in results.items():
        words = [finding.verdict for finding in findings.values()]
        rows[tuple(words)].append(f"`{model_type}`")
    order = sorted(rows, key=lambda words: (judge.UNTRIED in words, -len(rows[words])))
    lines = [f"| {' | '.join(words)} | {len(rows[words])} | {', '.join(rows[words])} |" for words in order]
    head = '| `runtime="vllm"` | `runtime="hf-mixq"` | Count | Model types |\n|---|---|---|---|'
    return "\n".join([f"With Transformers {transformers.__version__}:\n", head, *lines])


def main(chosen):
    FORMATS["auto-round"].loader()
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(None):
        judge.build("llama", Path(root))  # imports what every fork would otherwise import again
    names = chosen or model_types()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        results = dict(zip(names, pool.map(one, names), strict=True))
    broken = [name for name, found in results.items() if any(f.verdict == judge.BROKEN for f in found.values())]
    if not chosen and not broken:
        DOC.write_text(f"{DOC.read_text().partition(MARK)[0]}{MARK}\n{table(results)}\n")
    return f"Broken: {' '.join(broken)}" if broken else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
