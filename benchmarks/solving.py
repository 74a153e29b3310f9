"""The solver on the table of a 60-block, 512-expert model whose experts each have their own scheme."""

import time

import numpy as np

from hf_mixq.quant.knapsack import solve
from hf_mixq.quant.types.integer import Integer

UNITS, ROWS, COLUMNS = 60 * 512 * 3, 1024, 4096
SCHEMES = [Integer(b, g, s) for b in (2, 3, 4, 5, 6, 8) for g in (32, 64, 128) for s in (True, False) if s or b < 8]

chance = np.random.default_rng(0)
shape = np.array([4.0**-scheme.bits * scheme.group_size**0.25 for scheme in SCHEMES])
costs = chance.lognormal(0, 2, (UNITS, 1)) * shape * chance.lognormal(0, 0.05, (UNITS, len(SCHEMES)))
sizes = np.tile([scheme.packed_bytes(ROWS, COLUMNS) for scheme in SCHEMES], (UNITS, 1))
start = time.perf_counter()
solution = solve(costs, sizes, int(4.5 * UNITS * ROWS * COLUMNS / 8))
print(f"{UNITS} units × {len(SCHEMES)} schemes: {time.perf_counter() - start:.1f} s, gap {solution.gap:.1e}")
