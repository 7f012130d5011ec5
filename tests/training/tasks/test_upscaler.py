import pytest
import torch

from fdnn import FDNN, FDNNError
from fdnn.models.generator import Generator, GeneratorConfig
from fdnn.styles.rng import Rng
from fdnn.training.tasks.upscaler import compute_periodic_error
from tests.training.helpers import make_config, make_trainer


def test_upscaler_task_improves_on_its_initial_bilinear_upsampling(tmp_path, vgg16):
    torch.manual_seed(0)
    FDNN(Generator(GeneratorConfig(64, (16, 16, 24), 1))).save_pretrained(tmp_path)
    arguments = ["--preset", "upscaler", "--init-from", tmp_path, "--size", 64, "--texture-backbone", vgg16]
    trainer = make_trainer(
        *arguments, "--crop-count", 1, "--crop-size", 32, "--learning-rate", 0.01, "--pixel-adversarial-ratio", 0
    )

    @torch.no_grad()
    def measure_psnr():
        return trainer.task.validate(trainer.task.model, Rng(0))[0]["psnr/upscaler"]

    initial_psnr = measure_psnr()
    for _ in range(30):
        trainer.train_step()
    assert measure_psnr() > initial_psnr + 0.5


def test_compute_periodic_error_detects_only_a_two_pixel_pattern():
    checkerboard = torch.tensor([[0.1, -0.1], [-0.1, 0.1]]).repeat(1, 3, 16, 16)
    assert compute_periodic_error(checkerboard + 0.3).item() == pytest.approx(0.1)
    assert compute_periodic_error(torch.full((1, 3, 32, 32), 0.3)) < 1e-6


def test_crop_size_must_fit_the_half_size_photo():
    with pytest.raises(FDNNError, match=r"--crop-size 160 .* half of --size 256"):
        make_config("--preset", "upscaler", "--size", 256)
