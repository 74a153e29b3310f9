import pytest
import torch

from hf_mixq.stages.calibration.rng import PROBES, logit_probes, uniforms

POINTS = uniforms(0, PROBES, 0, 20_000)


def probabilities(sharpness):
    return (sharpness * torch.randn(12, generator=torch.Generator().manual_seed(0))).softmax(0)


@pytest.mark.parametrize("sharpness", [0.0, 1.0, 4.0])
def test_probes_have_the_curvature_of_the_kl_as_their_covariance(sharpness):
    p = probabilities(sharpness)
    probes = logit_probes(p.repeat(len(POINTS), 1), POINTS)
    curvature = torch.autograd.functional.hessian(lambda logits: -(p * logits.log_softmax(0)).sum(), p.log())
    assert (probes.T @ probes / len(POINTS) - curvature).norm() < 0.05 * curvature.norm()


def test_a_certain_prediction_has_no_gradient():
    assert not logit_probes(torch.eye(3), torch.tensor([0.0, 0.5, 1 - 2**-24])).any()
