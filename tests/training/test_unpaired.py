import pytest
import torch

from fdnn.face.geometry import TEMPLATE
from fdnn.models.layers import get_luma
from fdnn.training import unpaired
from fdnn.training.distillation import make_distillation_target

VARNISH, SKIN = (torch.tensor(rgb).view(1, 3, 1, 1).expand(1, 3, 64, 64) for rgb in ((0.3, 0.3, 0.05), (0.8, 0.6, 0.5)))
FACE, CORNER = (0, slice(None), 32, 32), (0, slice(None), 0, 0)
CONFIG = unpaired.UnpairedConfig()


def get_redness(rgb):
    return rgb[0] - rgb[1]


@pytest.mark.parametrize("strength", [0.0, 0.5, 1.0])
def test_pseudo_target_removes_varnish_and_keeps_a_dark_subject_darker(strength):
    target = unpaired.make_pseudo_target(VARNISH, SKIN, torch.tensor([strength]))
    assert get_redness(target[FACE]) > 0.1
    assert get_luma(VARNISH).mean() - 1e-4 < get_luma(target).mean() < 0.8 * get_luma(SKIN).mean()


def test_pseudo_target_keeps_background_chroma_at_low_strength():
    low, high = (unpaired.make_pseudo_target(VARNISH, SKIN, torch.tensor([strength])) for strength in (0.0, 1.0))
    assert get_redness(low[CORNER]) < 0.05 and torch.allclose(high[CORNER], high[FACE])


def test_content_loss_keeps_fine_detail_only_at_low_strength():
    striped = SKIN + 0.1 * (torch.arange(64) % 2 - 0.5)

    def compute_cost_of_smoothing(strength):
        kept, smoothed = (
            unpaired.content_loss(output, striped, SKIN, torch.tensor([strength]), CONFIG) for output in (striped, SKIN)
        )
        return (smoothed - kept).item()

    assert compute_cost_of_smoothing(0.0) == pytest.approx(30 * 0.05, abs=0.1)
    assert compute_cost_of_smoothing(0.5) <= 0


def test_distillation_target_follows_strength_and_cancels_asymmetric_errors():
    def teacher(images, strength):
        return images + torch.linspace(-0.04, 0.04, 64)

    for strength, expected in ((0.0, VARNISH), (1.0, 0.2 * VARNISH + 0.8 * SKIN)):
        torch.testing.assert_close(make_distillation_target(teacher, VARNISH, SKIN, torch.tensor([strength])), expected)


def test_detach_chroma_passes_gradients_to_luma_only():
    images = (0.2 + 0.6 * torch.rand(2, 3, 16, 16)).requires_grad_()
    output = unpaired.detach_chroma(images)
    (chroma_gradient,) = torch.autograd.grad(get_redness(output.transpose(0, 1)).sum(), images, retain_graph=True)
    (luma_gradient,) = torch.autograd.grad(get_luma(output).sum(), images)
    assert torch.allclose(output, images, atol=1e-6) and not chroma_gradient.any() and luma_gradient.all()


def test_select_narrowest_mouths_is_scale_invariant():
    landmarks = torch.tensor(TEMPLATE).repeat(3, 1, 1) * torch.tensor([1, 1, 3]).view(3, 1, 1)
    landmarks[0, 4, 0] += 0.03
    assert sorted(unpaired.select_narrowest_mouths(landmarks, 2).tolist()) == [1, 2]
