import math

import pytest
import torch
from torch import nn

from fdnn.training.texture import BalanceGradients, TextureConfig, TextureLoss


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_balance_gradients_scales_the_second_gradient_per_image(scale):
    images = torch.zeros(2, 1, 1, 2, requires_grad=True)
    first, second = BalanceGradients.apply(images, 0.25)
    ((first[:, 0, 0, 0] * torch.tensor([2.0, 8.0])).sum() - scale * second[..., 1].sum()).backward()
    torch.testing.assert_close(images.grad.flatten(1), torch.tensor([[2, -0.5], [8, -2]]))


class ConstantDiscriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor([0.0, 2.0]).view(1, 2, 1, 1))

    def forward(self, inputs):
        return [self.logits + 0 * inputs[0][:, :1]]


def test_texture_loss_scores_paintings_on_their_own_channel_and_without_a_target():
    real = torch.ones(3, 3, 4, 4)
    fake = real * torch.tensor([0.5, 0.5, 9]).view(3, 1, 1, 1)
    config = TextureConfig(perceptual_weight=2, adversarial_weight=1)
    loss = TextureLoss(config, lambda images: [images], fake, real, paired_count=2)
    losses = loss.compute_network_losses(ConstantDiscriminator(), torch.tensor([0.0, 0.0, 3.0]))
    assert losses["perceptual"].item() == pytest.approx(1)
    assert losses["adversarial"].item() == pytest.approx(math.log1p(math.exp(-2)))
    losses = loss.compute_discriminator_losses(ConstantDiscriminator())
    assert losses["paired"].item() == pytest.approx(2 * math.log(2))
    assert losses["unpaired"].item() == pytest.approx(math.log1p(math.exp(-2)) + math.log1p(math.exp(2)))
