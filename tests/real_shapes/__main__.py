"""`python -m tests.real_shapes [MODEL or TARGET ...]`. Without any it tries all, and rewrites the docs' table."""

import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

from hf_mixq.formats import FORMATS
from hf_mixq.hf.isolation import isolated
from tests.real_shapes import judge
from tests.real_shapes.models import MODELS

DOC = Path(__file__).parents[2] / "docs/families.md"
MARK = "<!-- `make test-shapes` writes this table. -->"
BROKEN = "BROKEN"


def row(labels, name):
    cells = []
    with tempfile.TemporaryDirectory() as root:
        source = isolated(partial(judge.build, name, Path(root, name)), judge.SECONDS)
        for label in labels:
            start, detail = time.monotonic(), ""
            try:
                cells.append(judge.judge(name, source, label))
            except Exception:
                cells.append(BROKEN)
                detail = traceback.format_exc(limit=-1)[-1500:]
            print(f"{name:16} {label:8} {cells[-1]:8} {time.monotonic() - start:4.0f} s {detail}", flush=True)
            shutil.rmtree(Path(root, label), ignore_errors=True)
        return ["default" if judge.weights_of(source) < judge.MOST_WEIGHTS_FOR_GPTQ else "fast", *cells]


def table(rows):
    lines = [["Shape", "Effort", *judge.TARGETS], ["---"] * (2 + len(judge.TARGETS))]
    lines += [[name, *cells] for name, cells in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(chosen):
    if unknown := set(chosen) - {*MODELS, *judge.TARGETS}:
        return f"Unknown: {' '.join(unknown)}. Choose from {' '.join([*MODELS, *judge.TARGETS])}."
    FORMATS["auto-round"].loader()  # imports what every fork would otherwise import again
    names = [name for name in MODELS if name in chosen] or list(MODELS)
    labels = [label for label in judge.TARGETS if label in chosen] or list(judge.TARGETS)
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("fork")) as pool:
        rows = dict(zip(names, pool.map(partial(row, labels), names), strict=True))
    if broken := [name for name, cells in rows.items() if BROKEN in cells]:
        return f"Broken: {' '.join(broken)}"
    if not chosen:
        DOC.write_text(re.sub(rf"(?<={re.escape(MARK)}\n)(\|.*\n)*", table(rows), DOC.read_text()))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
