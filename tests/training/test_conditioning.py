import pytest
import torch
from torch.nn import functional as F

from fdnn.face.geometry import TEMPLATE
from fdnn.models.conditioning import LATENT_SIZE
from fdnn.styles.rng import Rng
from fdnn.training import conditioning

LANDMARKS = torch.from_numpy(TEMPLATE).float()[None]


def test_sample_hints_holds_true_colors_only_under_its_mask():
    target = Rng(0).rand(400, 3, 64, 64)
    colors, mask = conditioning.sample_hints(target, LANDMARKS.expand(400, -1, -1), Rng(1)).split(3, 1)
    assert set(mask.unique().tolist()) == {0, 1}
    torch.testing.assert_close(colors, F.avg_pool2d(target, 2) * mask)
    assert mask.amax((1, 2, 3)).mean() == pytest.approx(conditioning.HINT_PROBABILITY, abs=0.08)
    assert mask.mean((1, 2, 3)).max() < 1.3 * conditioning.MAX_HINT_DENSITY


def test_sample_conditioning_encodes_the_sign_of_the_error_and_not_its_magnitude():
    prediction = torch.full((200, 3, 32, 32), 0.5)
    errors = torch.linspace(-0.3, 0.3, 200)
    target = prediction + errors.view(-1, 1, 1, 1)
    latent = conditioning.sample_conditioning(target, prediction, LANDMARKS.expand(200, -1, -1), Rng(0))["latent"]
    assert latent.shape == (200, LATENT_SIZE)
    is_used = latent.any(1)
    assert is_used.float().mean() == pytest.approx(conditioning.LATENT_PROBABILITY, abs=0.1)
    torch.testing.assert_close(latent[is_used, 0], errors[is_used].sign())  # the first attribute is the skin's luma


def test_pool_around_points_reads_x_then_y():
    ramp = (torch.arange(64) + 0.5) / 64
    image = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64)])[None]
    torch.testing.assert_close(conditioning.pool_around_points(image, LANDMARKS, 0.03), LANDMARKS)


def test_iris_color_loss_counts_chroma_at_the_eyes_alone():
    target = torch.full((1, 3, 128, 128), 0.5)
    blue_eyes, blue_chin = target.clone(), target.clone()
    blue_eyes[:, 2, 48:72] += 0.2
    blue_chin[:, 2, 100:] += 0.2
    expected = 0.2 * (2 * 0.114 + 0.886) / 3
    assert conditioning.iris_color_loss(blue_eyes, target, LANDMARKS) == pytest.approx(expected, rel=1e-3)
    assert conditioning.iris_color_loss(blue_chin, target, LANDMARKS) < 1e-5
    assert conditioning.iris_color_loss(target + 0.2, target, LANDMARKS) < 1e-5
