"""The optional inputs that steer a generator: sparse color hints and a latent vector."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import sum_windows

LATENT_SIZE = 12


def make_empty_conditioning(image: Tensor) -> dict[str, Tensor]:
    """Returns the inputs that request the most likely result for `image`, N x 3 x S x S.

    `hints` is N x 4 x S/2 x S/2: RGB in [0, 1], and a mask that is 1 where the output must have that color.
    `latent` is N x LATENT_SIZE. A value of 1 or -1 moves one attribute of the face, such as the hair's luma, by the
    typical error of its estimate.
    """
    count, size = image.shape[0], image.shape[3] // 2
    return {"hints": image.new_zeros(count, 4, size, size), "latent": image.new_zeros(count, LATENT_SIZE)}


def make_example_conditioning(image: Tensor) -> dict[str, Tensor]:
    return {name: torch.rand_like(value).round() for name, value in make_empty_conditioning(image).items()}


class ConditioningEmbedding(nn.Module):
    """Embeds the conditioning for a network's stem and its tokens. It starts at zero, so it fits trained weights."""

    def __init__(self, stem_channels: int, token_channels: int, token_stride: int) -> None:
        """`token_stride` is the width of a token in hint pixels."""
        super().__init__()
        self.token_stride = token_stride
        self.stem_projection = nn.Conv2d(8, stem_channels, 1, bias=False)
        self.token_projection = nn.Linear(4, token_channels, bias=False)
        self.latent_projection = nn.Linear(LATENT_SIZE, token_channels, bias=False)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hints: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Returns N x stem_channels x S/2 x S/2 and N x tokens x token_channels."""
        mask = hints[:, 3:]
        hints = torch.cat([(6 * hints[:, :3] - 3) * mask, mask], 1)
        # Means over the hinted pixels alone, so that one hint is as strong as many.
        local, pooled = (
            mean / (mean[:, 3:] + 1e-3) for mean in (sum_windows(hints) / 25, F.avg_pool2d(hints, self.token_stride))
        )
        stem = self.stem_projection(torch.cat([hints, local], 1).contiguous(memory_format=torch.channels_last))
        return stem, self.token_projection(pooled.flatten(2).transpose(1, 2)) + self.latent_projection(latent)[:, None]
