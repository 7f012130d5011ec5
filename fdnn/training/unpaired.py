"""Training on painting crops, which have no photo: a pseudo-target constrains what the adversarial loss changes.

Images are aligned crops, N x 3 x S x S in [0, 1], and `strength` holds N values in [0, 1].
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..models.layers import get_chroma, get_luma
from ..styles import degradations, ops
from ..styles.rng import Rng
from ..styles.sampler import StyleSampler
from .config import RunConfig, option
from .losses import root_mean_square
from .paired import get_head_mask

RESTYLED_STRENGTH = 0.5


@dataclass(frozen=True, kw_only=True)
class UnpairedConfig(RunConfig):
    unpaired_fraction: float = option(
        0.25, "fraction of painting crops in the batch, in two steps of three", allow_zero=True, maximum=0.5
    )
    unpaired_adversarial_weight: float = option(
        8.0, "factor on --adversarial for paintings at strength 1, without --teacher", allow_zero=True
    )
    content_weight: float = option(
        0.75, "weight of the paintings' content loss, times --unpaired-fraction, without --teacher", allow_zero=True
    )
    content_detail_weight: float = option(30.0, "content loss: fine luma detail, at strength 0", allow_zero=True)
    content_chroma_weight: float = option(3.0, "content loss: chroma", allow_zero=True)
    content_local_chroma_weight: float = option(8.0, "content loss: high-pass chroma", allow_zero=True)


def sample_painting_crops(sampler: StyleSampler, count: int, rng: Rng) -> Tensor:
    """Painting crops with a slight elastic warp: there are few, and both networks would overfit them.

    Most are edge-padded. Half get other artwork as a background, or the padding would be the only feature by which the
    generator recognizes a painting.
    """
    crops = ops.sample_images(sampler.painting_crops, count, rng)
    crops = degradations.random_recrop(crops, rng, elastic_amplitude=0.02)
    background = ops.transfer_palette(ops.sample_images(sampler.artwork_images, count, rng), crops, rng)
    composite = torch.lerp(background, crops, get_head_mask(crops.shape[3], 0.7, 0.9, crops.device))
    return ops.random_select(0.5, composite, crops, rng)


@torch.no_grad()
def predict_restyled(generator: nn.Module, restyled_paintings: Tensor) -> Tensor:
    """The output of `generator` for paintings under a style that it has learned from pairs."""
    strength = restyled_paintings.new_full((len(restyled_paintings),), RESTYLED_STRENGTH)
    return generator(restyled_paintings, strength).clamp(0, 1)


def make_pseudo_target(paintings: Tensor, restyled_prediction: Tensor, strength: Tensor) -> Tensor:
    """The luma and chroma that restored paintings should have.

    The known style behind `restyled_prediction` (see `predict_restyled`) removes the paint and the varnish. It also
    removes two true properties, which are restored here: the subject's mean luma, and the chroma around the face.
    """
    strength = strength.view(-1, 1, 1, 1)
    face_mask = get_head_mask(paintings.shape[3], 0.45, 0.7, paintings.device)
    painting_luma, predicted_luma = (
        (get_luma(images) * face_mask).mean((2, 3), keepdim=True) + 0.01 for images in (paintings, restyled_prediction)
    )
    prediction = restyled_prediction * (painting_luma / predicted_luma) ** 0.4
    luma = torch.lerp(get_luma(paintings), get_luma(prediction), strength.sqrt())
    return luma + torch.lerp(get_chroma(prediction), get_chroma(paintings), 0.8 * (1 - strength) * (1 - face_mask))


def content_loss(
    output: Tensor, paintings: Tensor, pseudo_target: Tensor, strength: Tensor, config: UnpairedConfig
) -> Tensor:
    """The distance of each output from `pseudo_target`, and below strength 0.5 from the painting's fine detail."""
    luma_error, chroma_error = get_luma(output - pseudo_target), ops.blur(get_chroma(output - pseudo_target), 1.5)
    coarse_luma_error = ops.blur(luma_error, 8)
    structure_loss = (ops.blur(luma_error, 3) - coarse_luma_error).abs().mean((1, 2, 3))
    color_loss = (
        coarse_luma_error.abs().mean((1, 2, 3))
        + config.content_chroma_weight * root_mean_square(chroma_error)
        # A separate term, or the pseudo-target's global chroma error would dominate local artifacts.
        + config.content_local_chroma_weight * root_mean_square(chroma_error - ops.blur(chroma_error, 12))
    )
    luma_change = get_luma(output - paintings)
    detail_loss = (luma_change - ops.blur(luma_change, 3)).abs().mean((1, 2, 3))
    # Strength relaxes only detail and structure: at a high adversarial weight, unconstrained color oversaturates.
    return (
        config.content_detail_weight * (1 - 2 * strength).clamp(min=0) * detail_loss
        + (9 - 8 * strength) * structure_loss
        + (0.6 + 0.8 * strength) * color_loss
    )


def detach_chroma(images: Tensor) -> Tensor:
    """`images` clamped to [0, 1], with no gradient to their chroma, where the adversarial loss causes artifacts."""
    return (get_luma(images) + get_chroma(images).detach()).clamp(0, 1)


def match_luma_statistics(images: Tensor, photos: Tensor) -> Tensor:
    """`images` with the luma mean and contrast of `photos`, or the generator would exploit harsher lighting."""
    (std, mean), (target_std, target_mean) = (
        torch.std_mean(get_luma(batch), (2, 3), keepdim=True) for batch in (images, photos)
    )
    return (images - mean) * (target_std + 0.02) / (std + 0.02) + target_mean


def select_narrowest_mouths(landmarks: Tensor, count: int) -> Tensor:
    """The indices of the `count` faces (N x 5 x 2) with the lowest ratio of mouth width to eye distance.

    Subjects of paintings rarely smile. With arbitrary photos as real examples, the generator would add a smile.
    """
    eye_distance, mouth_width = ((landmarks[:, index] - landmarks[:, index + 1]).norm(dim=1) for index in (0, 3))
    return (mouth_width / eye_distance).argsort()[:count]
