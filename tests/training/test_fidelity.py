import pytest
import torch

from fdnn import FDNNError
from fdnn.io.images import to_float_tensor
from fdnn.styles import ops
from fdnn.training.context import TrainingContext
from fdnn.training.fidelity import FidelityConfig, build_fidelity_loss, load_face_recognizer

NO_PAINTINGS = torch.zeros(0)


@pytest.fixture(scope="module")
def fidelity_loss(edgeface):
    return build_fidelity_loss(FidelityConfig(identity_backbone=str(edgeface)), TrainingContext())


@pytest.fixture(scope="module")
def face(fast_model, photo):
    return to_float_tensor([fast_model.destylize(photo).faces[0].crop])


def widen_mouth(face, factor):
    grid = ops.make_grid(face)
    x, y = grid.split(1, 1)
    return ops.sample_grid(face, torch.cat([x / (1 + (factor - 1) * (-(((y - 0.45) / 0.15) ** 2)).exp()), y], 1))


def test_load_face_recognizer_multiplies_the_factored_layers(edgeface):
    state, inputs = torch.load(edgeface), torch.randn(3, 48)
    first, second, bias = (
        state[f"model.stages.0.blocks.0.mlp.fc1.{key}"] for key in ("linear1.weight", "linear2.weight", "linear2.bias")
    )
    layer = load_face_recognizer(str(edgeface)).get_submodule("stages.0.blocks.0.mlp.fc1")
    torch.testing.assert_close(layer(inputs), inputs @ first.T @ second.T + bias)


def test_load_face_recognizer_rejects_other_files(resnet, tmp_path):
    (tmp_path / "text.pt").write_text("not a checkpoint")
    for path in (resnet, tmp_path / "text.pt", tmp_path / "missing.pt"):
        with pytest.raises(FDNNError, match="--identity-backbone"):
            load_face_recognizer(str(path))


def test_fidelity_loss_ignores_chroma(fidelity_loss, face):
    losses = fidelity_loss(ops.adjust_saturation(face, 0.3), face, NO_PAINTINGS)
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        {"identity": 0, "landmarks": 0}, abs=1e-4
    )


def test_landmark_loss_grows_with_the_mouth_width(fidelity_loss, face):
    small, large = (fidelity_loss(widen_mouth(face, factor), face, NO_PAINTINGS)["landmarks"] for factor in (1.1, 1.4))
    assert 0 < 2 * small < large


def test_strength_relaxes_the_losses_of_a_painting(fidelity_loss, face):
    photo, weak, strong = (
        fidelity_loss(widen_mouth(face, 1.4), face, strength)["landmarks"]
        for strength in (NO_PAINTINGS, torch.zeros(1), torch.ones(1))
    )
    assert photo == weak and strong.item() == pytest.approx(0.3 * weak.item())
