"""Saves mlx-lm's logits for a checkpoint: logits.py FOLDER IDS.npy LOGITS.npy.

It runs as a script, since MLX's threads don't survive a fork.
"""

import sys
from pathlib import Path

import numpy as np


def main(folder: str, ids: str, output: str) -> None:
    import mlx.core as mx

    mx.set_default_device(mx.cpu)  # on a Mac, torch may be holding the GPU's memory
    from mlx_lm.utils import load_model

    model, _ = load_model(Path(folder))
    model.set_dtype(mx.float32)
    np.save(output, np.array(model(mx.array(np.load(ids)))[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
