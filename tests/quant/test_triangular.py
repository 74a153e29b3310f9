import pytest
import torch

from hf_mixq.quant.hessian import add_gram, mirror
from hf_mixq.quant.triangular import cholesky, solve

SHAPES = [(40,), (640,), (701,), (2, 600)]  # small, whole bands, a last band in part, and a batch


def hessian_of(shape):
    *batch, size = shape
    rows = torch.randn(*batch, 2 * size, size, generator=torch.Generator().manual_seed(0))
    total = torch.zeros(*batch, size, size)
    add_gram(total, rows)
    torch.testing.assert_close(mirror(total), rows.mT @ rows, rtol=1e-4, atol=1e-2)
    return total


@pytest.mark.parametrize("shape", SHAPES)
def test_the_factor_is_torchs(shape):
    hessian = hessian_of(shape)
    wanted = torch.linalg.cholesky(hessian.double()).float()
    torch.testing.assert_close(cholesky(hessian), wanted, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_solution_gives_the_columns_back(shape, upper):
    factor = cholesky(hessian_of(shape))
    factor = factor.mT if upper else factor
    columns = factor.new_ones(*shape, 7).cumsum(-1)
    torch.testing.assert_close(factor @ solve(factor, columns, upper), columns, rtol=1e-4, atol=1e-3)
    assert solve(factor, columns[..., :0], upper).shape == (*shape, 0)


def test_a_matrix_that_is_not_positive_definite_is_refused():
    hessian = hessian_of((640,))
    hessian[600, 600] = -1
    with pytest.raises(torch.linalg.LinAlgError):
        cholesky(hessian)
