import pytest
import torch

from fdnn import FDNNError
from fdnn.cli.main import main
from fdnn.io.images import EXAMPLES_DIRECTORY, load_image, to_float_tensor
from fdnn.models.stylizer import StylizerConfig, TransformerNet
from fdnn.styles.rng import Rng
from fdnn.training.context import TrainingContext
from fdnn.training.tasks import stylizer
from tests.helpers import LANDSCAPE
from tests.training.helpers import make_config, make_trainer, run_training

ART_ARGUMENTS = ["--art", EXAMPLES_DIRECTORY / "portraits"]


@pytest.fixture
def arguments(vgg16):
    return ["--preset", "stylizer", "--backbone", vgg16, "--size", 48]


def get_loss_names(task, step):
    return {name: set(losses) for name, losses in task.compute_losses(step, Rng(step))}


def test_compute_gram_matrix_averages_channel_products():
    features = torch.tensor([[1.0, 3.0], [2.0, 0.0]]).view(1, 2, 1, 2)
    assert stylizer.compute_gram_matrix(features).tolist() == [[[5, 1], [1, 2]]]


def test_checkerboard_loss_measures_only_periodic_detail():
    pattern = torch.tensor([0.1, 0.1, -0.1, -0.1]).repeat(16).expand(1, 3, 64, 64)
    assert stylizer.checkerboard_loss(0.5 + pattern).item() == pytest.approx(0.01, rel=0.1)
    assert stylizer.checkerboard_loss(torch.linspace(0, 1, 64).expand(1, 3, 64, 64)) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--looks", 2, "--size", 32], "--size cannot be 32"),
        ([], "needs --style-picture"),
        (["--style-picture", LANDSCAPE, "--looks", 2], "--looks is 2"),
        (["--looks", 2, "--looks-from", "sky"], "Choose from art, faces, pairs"),
    ],
)
def test_stylizer_config_rejects_invalid_style_options(options, message):
    with pytest.raises(FDNNError, match=message):
        make_config("--preset", "stylizer", *options)


def test_stylizer_task_learns_identity_before_style(arguments):
    trainer = make_trainer(*arguments, "--style-picture", LANDSCAPE, "--learning-rate", 0.02, "--max-steps", 100)
    losses = [trainer.train_step()["stylizer"] for _ in range(12)]
    assert losses[-1] < 0.8 * losses[0]
    assert get_loss_names(trainer.task, 99) == {"stylizer": {"identity"}}
    assert get_loss_names(trainer.task, 100) == {"stylizer": {"content", "style", "checkerboard"}}


def test_stylizer_task_output_works_as_a_style(arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(stylizer, "IDENTITY_STEPS", 1)
    run_training(tmp_path / "wheat", *arguments, "--style-picture", LANDSCAPE, "--max-steps", 2)
    load_image(LANDSCAPE).resize((128, 128)).save(path := tmp_path / "input.png")
    assert main(["stylize", str(path), "--style", str(tmp_path / "wheat"), "-o", str(tmp_path / "output")]) == 0
    expected = TransformerNet.from_pretrained(tmp_path / "wheat")(to_float_tensor([load_image(path)]))
    assert (to_float_tensor([load_image(tmp_path / "output/input.png")]) - expected).abs().max() < 0.01


def test_stylizer_task_trains_one_embedding_per_style(arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(stylizer, "IDENTITY_STEPS", 0)
    arguments += [*ART_ARGUMENTS, "--looks-from", "faces", "--adversarial", 0.1, "--batch-size", 4, "--max-steps", 2]
    with pytest.raises(FDNNError, match="images for 99 styles"):
        run_training(tmp_path, *arguments, "--looks", 99)
    task = run_training(tmp_path, *arguments, "--looks", 2).task
    expected = {"content", "style", "checkerboard", "adversarial", "luma"}
    assert get_loss_names(task, 2) == {"stylizer": expected, "discriminator": {"art"}}
    # Embeddings start at zero. Each gets its own gradient, so their signs agree only by chance.
    first, second = TransformerNet.from_pretrained(tmp_path).style_embeddings.sign()
    assert first.abs().mean() > 0.9 and second.abs().mean() > 0.9 and (first != second).float().mean() > 0.02


def test_stylizer_task_init_from_copies_only_shared_weights(arguments, tmp_path):
    initial = TransformerNet(StylizerConfig(style_count=3))
    torch.nn.init.ones_(initial.style_embeddings)
    initial.save_pretrained(tmp_path)
    task = make_trainer(*arguments, *ART_ARGUMENTS, "--looks", 2, "--init-from", tmp_path).task
    assert torch.equal(task.model.conv[0].weight, initial.conv[0].weight)
    assert len(task.model.style_embeddings) == 2 and not task.model.style_embeddings.any()
    assert "identity" not in get_loss_names(task, 0)["stylizer"]


def test_stylizer_task_selects_same_styles_on_every_rank(arguments):
    config = make_config(*arguments, *ART_ARGUMENTS, "--looks", 2)
    first, second = (stylizer.StylizerTask(config, TrainingContext(rank=rank, world_size=2)) for rank in (0, 1))
    assert first.style_images.shape == (2, 3, 96, 96) and torch.equal(first.style_images, second.style_images)
