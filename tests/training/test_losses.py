import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fdnn.training.adversarial import compute_adversarial_loss, compute_discriminator_losses
from fdnn.training.losses import gradient_loss, perceptual_loss
from fdnn.training.paired import ReconstructionConfig, compute_reconstruction_losses


def make_logits(*values):
    """One head's logits, from the paired and the unpaired channel of each image."""
    return [torch.tensor(values, dtype=torch.float32).view(-1, 2, 1, 1)]


def test_perceptual_loss_is_relative_to_each_map():
    targets = [torch.ones(1, 2, 4, 4), torch.full((1, 2, 2, 2), 100.0)]
    assert perceptual_loss([1.1 * targets[0], 1.3 * targets[1]], targets).item() == pytest.approx(0.2)


def test_gradient_loss_ignores_a_constant_error():
    ramp = 5 + 0.25 * torch.arange(4.0).expand(1, 3, 4, 4)
    assert gradient_loss(ramp, torch.ones(1, 1, 4, 4)).item() == pytest.approx(0.25)


@pytest.mark.parametrize(("position", "weight"), [(0, 0.5), (16, 1.25)])
def test_reconstruction_losses_weight_the_head_and_ignore_padding(position, weight):
    output, valid_mask = torch.full((1, 3, 32, 32), 32.0), torch.zeros(1, 1, 32, 32)
    valid_mask[..., position, position] = 1
    losses = compute_reconstruction_losses(output, 0 * output, valid_mask, ReconstructionConfig(pixel_weight=2), False)
    assert (losses["pixel"].item(), losses["color"].item()) == pytest.approx((2 * weight**0.5, 3 * weight), rel=1e-4)


def test_adversarial_loss_reads_the_channel_of_each_image():
    losses = compute_adversarial_loss(nn.Identity(), make_logits((1, 9), (9, 2)), paired_count=1)
    torch.testing.assert_close(losses, F.softplus(torch.tensor([-1.0, -2.0])))


def test_discriminator_losses_compare_paintings_with_the_reference_photos():
    real, fake = make_logits((1, 9), (1, 2)), make_logits((3, 9), (3, 9), (9, 4))
    losses = compute_discriminator_losses(nn.Identity(), real, fake, torch.tensor([1]))
    expected = F.softplus(torch.tensor([[-1.0, 3.0], [-2.0, 4.0]])).sum(1)
    torch.testing.assert_close(torch.stack([losses["paired"], losses["unpaired"]]), expected)
