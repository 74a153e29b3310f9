"""Cholesky factors and triangular solves. Leading axes are batches.

On a CPU, a large matrix is worked on in bands, which makes nearly all of the arithmetic matmuls. torch always takes
these two operations from MKL, which on AMD's CPUs runs them at a quarter of the speed of its fastest matmul.
"""

import torch
from torch import Tensor

_BAND = 256


def _is_banded(matrix: Tensor) -> bool:
    return matrix.is_cpu and matrix.shape[-1] > 2 * _BAND


def cholesky(matrix: Tensor) -> Tensor:
    """Returns the lower factor. It may overwrite `matrix`, since a copy can take gigabytes."""
    if not _is_banded(matrix):
        return torch.linalg.cholesky(matrix)
    if matrix.ndim > 2:
        for single in matrix:
            cholesky(single)
        return matrix
    for start in range(0, len(matrix), _BAND):
        stop = start + _BAND
        band = slice(start, stop)
        columns = matrix[start:, band] - matrix[start:, :start] @ matrix[band, :start].T
        corner = torch.linalg.cholesky(columns[:_BAND])
        matrix[band, band] = corner
        matrix[stop:, band] = torch.linalg.solve_triangular(corner.T, columns[_BAND:], upper=True, left=False)
    return matrix.tril_()


def solve(factor: Tensor, columns: Tensor, upper: bool) -> Tensor:
    """Returns the X with `factor` · X = `columns`, for an upper or a lower triangular factor."""
    if not _is_banded(factor):
        return torch.linalg.solve_triangular(factor, columns, upper=upper)
    if factor.ndim > 2:
        return torch.stack([solve(*pair, upper) for pair in zip(factor, columns, strict=True)])
    solved = columns.clone(memory_format=torch.contiguous_format)
    starts = range(0, len(factor), _BAND)
    for start in reversed(starts) if upper else starts:
        band = slice(start, start + _BAND)
        known = slice(band.stop, None) if upper else slice(start)
        rest = solved[band] - factor[band, known] @ solved[known]
        solved[band] = torch.linalg.solve_triangular(factor[band, band], rest, upper=upper)
    return solved
