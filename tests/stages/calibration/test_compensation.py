import pytest
import torch

from hf_mixq.quant.gptq import ColumnRounder
from hf_mixq.quant.hessian import plan_compensation, unabsorbed_energy, unabsorbed_share
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.types.integer import Integer
from hf_mixq.stages.calibration.compensation import validated_shares
from hf_mixq.utils.distributed import ProcessGroup

WIDTH = 256


def tokens(count):
    torch.manual_seed(0)
    return torch.randn(count, WIDTH) + 0.3 * torch.randn(count, 16) @ torch.randn(16, WIDTH)


def gram(rows):
    return rows.mT @ rows


def mean_share(shares, variances):
    return float((shares * variances).sum() / variances.sum())


def left_by_gptq(fitted, judged):
    weight, scheme = torch.randn(256, WIDTH), Integer(8, 32)
    compensated = ColumnRounder(scheme, plan_compensation(gram(fitted), [scheme]))(weight).dequantize() - weight
    plain = round_to_nearest(weight, scheme, gram(fitted).diag()).dequantize() - weight
    return float((judged @ compensated.T).square().sum() / (judged @ plain.T).square().sum())


def test_the_unabsorbed_energy_is_that_of_gptqs_real_errors():
    fitted, unseen = tokens(1400).split([400, 1000])
    for energy, rows in zip(unabsorbed_energy(gram(fitted), unseen), (fitted, unseen), strict=True):
        assert float(energy / rows.square().sum()) == pytest.approx(left_by_gptq(fitted, rows), rel=0.05)


@pytest.mark.parametrize("used", [512, 2048])
def test_validated_shares_foretell_the_error_on_other_text(used):
    rounding, other = tokens(used + 4000).split([used, 4000])
    real, seen = left_by_gptq(rounding, other), gram(rounding[:512])
    shares, variances, _ = validated_shares(gram(rounding[:384]).triu(), rounding[384:512], 384 / used, ProcessGroup())
    torch.testing.assert_close(variances, seen.diag())
    assert mean_share(shares, variances) == pytest.approx(real, rel=0.05)


def test_fitted_shares_alone_fall_short_for_a_layer_that_is_wide_for_its_tokens():
    fitted, other = tokens(4320).split([320, 4000])
    assert mean_share(unabsorbed_share(gram(fitted)), gram(fitted).diag()) < 0.8 * left_by_gptq(fitted, other)


def test_experts_are_validated_one_by_one_and_those_that_lack_a_fold_keep_their_fitted_shares():
    rows = tokens(2048).view(4, 512, WIDTH)
    rows[1, 384:], rows[2, :384], rows[3] = 0, 0, 0
    shares, *_ = validated_shares(gram(rows[:, :384]), rows[:, 384:], 0.25, ProcessGroup())
    alone, *_ = validated_shares(gram(rows[0, :384]), rows[0, 384:], 0.25, ProcessGroup())
    torch.testing.assert_close(shares, torch.cat([alone[None], unabsorbed_share(gram(rows[1:]))]), rtol=1e-3, atol=1e-5)
