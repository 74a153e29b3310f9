"""Compensation across rows is trusted only as far as it holds on text that it was not fitted to."""

import pytest
import torch

from hf_mixq.quant.gptq import Rows, round_rows, unabsorbed_row_share
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.types.integer import Integer
from hf_mixq.stages.calibration.compensation import validated_row_shares
from hf_mixq.utils import ProcessGroup


def gradients(tokens, directions):
    return torch.randn(tokens, len(directions)) @ directions + torch.randn(tokens, directions.shape[1])


@pytest.mark.parametrize(("holds", "least", "most"), [(True, 1 / 8, 0.6), (False, 0.95, 1.2)])
def test_the_predicted_share_is_what_rounding_leaves_on_other_text(holds, least, most):
    torch.manual_seed(0)
    first, second, third = torch.randn(3, 16, 256)
    fitted = gradients(768, first)
    unseen = gradients(256, first if holds else second)
    other = gradients(2048, first if holds else third)
    covariance = fitted.T @ fitted
    assert unabsorbed_row_share(covariance).mean() < 0.6
    predicted = float(validated_row_shares(covariance.triu_(), unseen, ProcessGroup()).mean())

    scheme, weight = Integer(4, 32), torch.randn(256, 256)
    columns = plan_compensation(torch.eye(256), [scheme])
    costs = [
        (other @ (round_rows([rows], scheme, columns)[0].dequantize() - weight)).square().sum()
        for rows in (Rows(weight, covariance), Rows(weight))
    ]
    assert least < predicted < most
    # The prediction is a little high, since it is validated without a quarter of the tokens that rounding gets.
    assert predicted == pytest.approx(float(costs[0] / costs[1]), rel=0.2)
