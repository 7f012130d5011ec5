"""Tests of the face parser's data, augmentation and task, on drawings with one color per palette index."""

import io

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from fdnn import FDNNError
from fdnn.data.packs import write_pack
from fdnn.models.face_parser import FaceClass, FaceParser, make_class_mask
from fdnn.styles.rng import Rng
from fdnn.training import parsing_augmentation as augmentation
from fdnn.training.parsing_data import LabeledFaces, compute_sampling_weights, load_labeled_faces
from fdnn.training.tasks.face_parser import compute_iou_metrics
from tests.helpers import PHOTOS
from tests.training.helpers import make_config, make_trainer, run_training

PALETTE = np.random.default_rng(0).integers(0, 256, (19, 3), np.uint8)
# Palette indices and ellipses, from back to front: clothes, hair, neck, skin, both eyes and the mouth.
SHAPES = (
    (18, (0, 56, 64, 80)),
    (13, (10, 2, 54, 44)),
    (17, (22, 44, 42, 63)),
    (1, (16, 12, 48, 56)),
    (4, (21, 28, 27, 32)),
    (5, (37, 28, 43, 32)),
    (10, (26, 44, 38, 48)),
)


def encode_image(image, image_format="PNG"):
    image.save(buffer := io.BytesIO(), image_format, lossless=True)
    return buffer.getvalue()


def make_row():
    mask = Image.new("L", (64, 64))
    for palette_index, box in SHAPES:
        ImageDraw.Draw(mask).ellipse(box, palette_index)
    return {"image": encode_image(Image.fromarray(PALETTE[np.asarray(mask)])), "mask": encode_image(mask)}


def load_rows(rows, directory, size=64):
    write_pack({"train": rows}, path := directory / "rows.pack")
    return load_labeled_faces(str(path), size, size)[0]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("parsing") / "faces.pack"
    write_pack({"train": [make_row()] * 4, "validation": [make_row()] * 2}, path)
    return path


@pytest.fixture
def faces(dataset):
    images, labels = load_labeled_faces(str(dataset), 64, 64)[0]
    return LabeledFaces(images.repeat(4, 1, 1, 1) / 255, labels.repeat(4, 1, 1, 1))


@pytest.mark.parametrize(("mode", "image_format"), [("L", "PNG"), ("P", "PNG"), ("L", "WEBP")])
def test_load_labeled_faces_merges_palette_indices(mode, image_format, tmp_path):
    mask = Image.fromarray(np.tile(np.arange(19, dtype=np.uint8), (19, 1)))
    if mode == "P":
        mask.putpalette(PALETTE.tobytes())
    labels = load_rows([make_row() | {"mask": encode_image(mask, image_format)}], tmp_path, size=19).labels
    assert " ".join(FaceClass(label).name for label in labels[0, 0, 0].tolist()) == (
        "BACKGROUND SKIN SKIN GLASSES EYES EYES BROWS BROWS SKIN SKIN MOUTH MOUTH MOUTH HAIR HAT "
        "CLOTHES CLOTHES NECK CLOTHES"
    )


def test_load_labeled_faces_holds_out_rows_of_a_dataset_directory(faces, tmp_path):
    columns = {name: [{"bytes": value, "path": None}] * 20 for name, value in make_row().items()}
    features = datasets.Features({name: datasets.Image() for name in columns})
    datasets.Dataset.from_dict(columns, features).save_to_disk(tmp_path)
    train, validation = load_labeled_faces(str(tmp_path), 80, 64)
    assert train.images.shape == (18, 3, 80, 80) and torch.equal(validation.labels, faces.labels[:2])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": None}, "no image in the column `mask`"),
        ({"mask": b"text"}, "corrupt `mask`"),
        ({"mask": encode_image(Image.new("L", (8, 8), 19))}, "outside 0 to 18"),
        ({"mask": encode_image(Image.new("RGB", (8, 8), (0, 0, 200)))}, "with colors"),
        ({"image": encode_image(Image.new("RGB", (8, 10)))}, "8 x 10 pixels"),
    ],
    ids=["missing", "corrupt", "out_of_range", "colors", "not_square"],
)
def test_load_labeled_faces_rejects_invalid_rows(fields, message, tmp_path):
    with pytest.raises(FDNNError, match=f"row 1 .*{message}"):
        load_rows([make_row(), make_row() | fields], tmp_path)


def test_compute_sampling_weights_oversamples_hats_and_dark_chins(faces):
    images, labels = (255 * faces.images).byte(), faces.labels.clone()
    labels[0, :, :8] = FaceClass.HAT
    images[1, :, 48:] //= 4
    assert compute_sampling_weights(LabeledFaces(images, labels)).tolist() == [4, 3] + [1] * 14


def test_warp_faces_moves_labels_with_pixels(faces):
    images, labels = augmentation.warp_faces(faces, 96, Rng(0))
    is_skin_color = (images - torch.tensor(PALETTE[1]).view(3, 1, 1) / 255).abs().amax(1, keepdim=True) < 0.15
    is_skin = labels == FaceClass.SKIN
    assert images.shape == (16, 3, 96, 96) and (is_skin & is_skin_color).sum() / (is_skin | is_skin_color).sum() > 0.9
    assert (is_skin[1:] != is_skin[:1]).float().mean() > 0.03


@pytest.mark.parametrize(
    ("edit", "expected_label"),
    [
        (augmentation.add_collar, FaceClass.CLOTHES),
        (augmentation.add_beard, FaceClass.HAIR),
        (augmentation.PortraitAugmentation(torch.empty(0)).add_hat, FaceClass.HAT),
    ],
)
def test_synthetic_occluders_are_labeled_and_leave_eyes_and_mouth_visible(faces, edit, expected_label):
    images, labels = edit(faces, Rng(0))
    is_relabeled = labels != faces.labels
    assert labels[is_relabeled].unique().tolist() == [expected_label] and is_relabeled.float().mean() > 0.03
    assert not is_relabeled[make_class_mask(faces.labels, FaceClass.EYES, FaceClass.MOUTH)].any()
    difference = (images - faces.images).abs().mean(1, keepdim=True)
    assert difference[is_relabeled].mean() > 0.1 and difference[labels == FaceClass.EYES].mean() < 0.005


def test_replace_background_uses_artwork_and_preserves_the_head(faces):
    blue = torch.tensor([0, 0, 255], dtype=torch.uint8).view(1, 3, 1, 1).expand(1, 3, 64, 64)
    images, labels = augmentation.PortraitAugmentation(blue).replace_background(faces, Rng(0))
    assert torch.equal(labels, faces.labels)
    assert 5 <= (images[:, :2, 0, 0].sum(1) < 1e-3).sum() <= 14  # 60% are artwork
    torch.testing.assert_close(images[:, :, 16:48, 22:42], faces.images[:, :, 16:48, 22:42])


def test_compute_iou_metrics_averages_present_classes_and_merges_the_head():
    targets = torch.tensor([FaceClass.SKIN, FaceClass.SKIN, FaceClass.HAIR, FaceClass.HAT])
    predictions = torch.tensor([FaceClass.SKIN, FaceClass.HAIR, FaceClass.HAIR, FaceClass.HAIR])
    expected = {"mean_iou": (1 / 2 + 1 / 3 + 0) / 3, "head_iou": 3 / 4}
    assert compute_iou_metrics(predictions, targets) == pytest.approx(expected)


def test_parser_task_starts_from_detector_backbone_and_resumes_with_same_batches(model, dataset, style_arguments):
    arguments = ["--preset", "parser", *style_arguments, "--ahead", 2, "--reuse", 1]
    continuous, resumed = (make_trainer(*arguments, dataset=dataset).task for _ in range(2))
    torch.testing.assert_close(resumed.model.backbone.state_dict(), model.detector.backbone.state_dict())
    batches = [continuous.make_batch(step, Rng(step)) for step in (1, 2, 3)]
    torch.testing.assert_close(resumed.make_batch(3, Rng(3)), batches[-1], rtol=0, atol=0)


def test_parser_task_learns_and_saves_a_loadable_model(dataset, tmp_path):
    arguments = ["--preset", "parser", "--size", 64, "--batch-size", 4, "--learning-rate", 0.02, "--max-steps", 30]
    task = run_training(tmp_path, *arguments, dataset=dataset).task
    with torch.no_grad():
        metrics, _ = task.validate(FaceParser.from_pretrained(tmp_path), Rng(0))
    assert set(metrics) == {"mean_iou/photos", "head_iou/photos", "mean_iou/stylized", "head_iou/stylized"}
    assert metrics["head_iou/photos"] > 0.65  # labeling every pixel as head scores 0.47


def test_parser_task_rejects_unlabeled_photos_and_streaming():
    with pytest.raises(FDNNError, match="no image in the column `mask`"):
        make_trainer("--preset", "parser", dataset=PHOTOS)
    with pytest.raises(FDNNError, match="Omit --streaming"):
        make_config("--preset", "parser", "--streaming")
