import pytest
import torch

from fdnn import FDNN, FDNNError
from fdnn.data.datasets import load_training_faces
from fdnn.data.packs import write_pack
from fdnn.evaluation.evaluator import EvaluationOptions, evaluate_model
from fdnn.evaluation.metrics import compute_psnr
from fdnn.io.images import to_pil_images
from fdnn.styles.procedural import apply_oil
from fdnn.styles.rng import Rng
from tests.helpers import PHOTOS, encode_to_bytes
from tests.training.helpers import assert_same_weights, make_trainer, run_training


def test_fine_tuning_learns_a_style_keeps_the_others_and_makes_it_seen(fast_model, tmp_path):
    photos = load_training_faces(PHOTOS, 128)[0].take([0, 1]).photo
    pairs = zip(to_pil_images(1 - photos), to_pil_images(photos), strict=True)
    rows = [{"stylized": encode_to_bytes(negative), "photo": encode_to_bytes(photo)} for negative, photo in pairs]
    write_pack({"train": rows, "test": rows}, dataset := tmp_path / "negatives")
    arguments = ["--preset", "fine-tune", "--perceptual", 0, "--max-steps", 6, "--learning-rate", 0.004, "--log-with"]
    run_training(tmp_path / "run", *arguments, dataset=dataset)
    tuned = FDNN.from_pretrained(tmp_path / "run", variant="fast", backend="torch")

    options = EvaluationOptions(use_metric_models=False, use_input_baseline=False)
    before, after = (evaluate_model(model, str(dataset), options)[0] for model in (fast_model, tuned))
    assert "unseen" not in after and after["seen"]["psnr"] > before["unseen"]["psnr"] + 0.1
    with torch.no_grad():
        inputs = apply_oil(photos, Rng(0)), torch.full((2,), 0.5)
        assert compute_psnr(tuned.generator(*inputs), fast_model.generator(*inputs)).min() > 20
    assert_same_weights(*(dict(model.generator.named_buffers()) for model in (tuned, fast_model)))


def test_fine_tuning_rejects_plain_photos():
    with pytest.raises(FDNNError, match="needs pairs"):
        make_trainer("--preset", "fine-tune")
