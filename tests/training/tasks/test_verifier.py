import pytest
import torch

from fdnn import FDNN
from fdnn.data.packs import write_pack
from fdnn.errors import FDNNError
from fdnn.io.images import to_float_tensor
from fdnn.styles.rng import Rng
from fdnn.training.tasks.verifier import augment_candidates, crop_center, load_candidates
from tests.helpers import encode_to_bytes
from tests.training.helpers import make_trainer, run_training


@pytest.fixture
def crop(portrait):
    return portrait.crop((80, 50, 208, 178))


def write_candidates(path, crop, row_count=10, **columns):
    write_pack({"train": [{"image": encode_to_bytes(crop), **columns}] * row_count}, path)
    return path


def test_verifier_task_moves_logits_toward_labels_and_keeps_other_components(model, crop, tmp_path):
    pack = write_candidates(tmp_path / "candidates", crop, probability=0, weight=1)
    run_training(tmp_path / "run", "--preset", "verifier", "--max-steps", 8, "--average", 0, dataset=pack)
    trained = FDNN.from_pretrained(tmp_path / "run")
    assert trained.verifier.head[-1].bias < model.verifier.head[-1].bias
    assert trained.verifier.config.training[:-1] == model.verifier.config.training
    torch.testing.assert_close(trained.detector.state_dict(), model.detector.state_dict(), rtol=0, atol=0)


def test_verifier_task_starts_from_detector_backbone(model, crop, tmp_path):
    FDNN(model.generator, detector=model.detector).save_pretrained(tmp_path / "pipeline")
    pack = write_candidates(tmp_path / "candidates", crop, probability=1, weight=1)
    task = make_trainer("--preset", "verifier", "--init-from", tmp_path / "pipeline", dataset=pack).task
    torch.testing.assert_close(task.model["verifier"].backbone.state_dict(), model.detector.backbone.state_dict())


def test_load_candidates_rejects_missing_columns_and_too_few_rows(crop, tmp_path):
    with pytest.raises(FDNNError, match="row 0 needs the columns image, probability, weight"):
        load_candidates([write_candidates(tmp_path / "unlabeled", crop)])
    with pytest.raises(FDNNError, match="at least 10 rows in --dataset, not 9"):
        load_candidates([write_candidates(tmp_path / "small", crop, 9, probability=1, weight=1)])


def test_augment_candidates_returns_varied_crops_of_inference_size(crop):
    images = to_float_tensor([crop] * 16)
    crops = augment_candidates(images, Rng(0))
    assert crops.shape == crop_center(images).shape == (16, 3, 96, 96)
    assert crops.min() >= 0 and crops.max() <= 1 and len(crops.unique(dim=0)) == 16
