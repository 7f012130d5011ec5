import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from fdnn.data.faces import FaceBatch, align_row, collate_faces, crop_face
from fdnn.data.transforms import random_flip_affine
from fdnn.errors import FDNNError, NoFaceError
from fdnn.face.geometry import TEMPLATE, FaceGeometry
from fdnn.io.images import to_uint8_tensor
from fdnn.styles.rng import Rng
from tests.data.rows import make_aligned_row, make_image_field, make_noise_image
from tests.helpers import make_blank_image


@pytest.mark.parametrize("size", [128, 256, 512])
def test_align_row_keeps_pixels_of_an_aligned_image(size):
    image = make_noise_image(size)
    face = align_row(make_aligned_row(image), size, "row")
    assert torch.equal(face.photo, to_uint8_tensor([image])) and face.valid_mask.all()
    assert face.stylized is face.photo


@pytest.mark.parametrize("size", [128, 256, 512])
def test_crop_face_maps_landmarks_to_the_template(size):
    image, landmarks = Image.new("RGB", (300, 300)), TEMPLATE * 200 + (-50, 40)
    ImageDraw.Draw(image).circle(tuple(landmarks[2]), 4, "white")
    face = crop_face(image, None, FaceGeometry.from_landmarks(landmarks), size)
    assert np.allclose(face.geometry.landmarks[0], TEMPLATE * size, atol=1e-3)
    nose_x, nose_y = (TEMPLATE[2] * size).astype(int)
    assert face.photo.shape == (1, 3, size, size) and face.photo[0, :, nose_y, nose_x].min() > 240
    assert not face.valid_mask[..., : size // 4].any() and face.valid_mask[..., size // 4 :].all()


def test_crop_face_warps_an_image_that_is_one_pixel_off():
    image = make_noise_image(128)
    face = crop_face(image, None, FaceGeometry.from_landmarks(TEMPLATE * 128 + (1, 0)), 128)
    assert torch.equal(face.photo[..., :-1], to_uint8_tensor([image])[..., 1:])


def test_align_row_detects_missing_landmarks(model, photo):
    field = make_image_field(photo)
    expected = align_row({"image": field, "landmarks": model.detect_faces(photo)[0].landmarks}, 64, "row").photo
    for columns in ({}, {"landmarks": None}, {"landmarks": []}, {"landmarks": None, "stylized": field}):
        assert (align_row({"image": field, **columns}, 64, "row").photo.int() - expected).abs().max() <= 1


def test_align_row_takes_pairs_without_a_landmarks_column_as_aligned():
    images = [make_noise_image(32, seed) for seed in (0, 1)]
    face = align_row({"photo": make_image_field(images[0]), "sketch": make_image_field(images[1])}, 32, "row")
    assert torch.equal(torch.cat([face.photo, face.stylized]), to_uint8_tensor(images))


def test_align_row_raises_without_a_face():
    with pytest.raises(NoFaceError, match="row 3: no face"):
        align_row({"image": make_image_field(make_blank_image())}, 32, "row 3")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"landmarks": [[1, 2]] * 4}, "five distinct"),
        ({"landmarks": [[1, 2]] * 5}, "five distinct"),
        ({"landmarks": [[None, 2], *TEMPLATE[1:].tolist()]}, "five distinct"),
        ({"landmarks": [TEMPLATE.tolist()] * 2}, "--art"),
        ({"box": [1, 2]}, "a box must be"),
        ({"image": "face.png"}, "not str"),
        ({"image": None}, "column image"),
    ],
)
def test_align_row_rejects_invalid_fields(columns, message):
    with pytest.raises(FDNNError, match=f"row 3.*{message}"):
        align_row(make_aligned_row(make_noise_image(32)) | columns, 32, "row 3")


def test_face_batch_split_inverts_concatenate():
    faces = [align_row(make_aligned_row(make_noise_image(32, seed)), 32, "row") for seed in range(3)]
    batch = FaceBatch.concatenate(faces)
    assert len(batch) == len(batch.geometry) == 3 and batch.photo.dtype == torch.uint8
    assert all(torch.equal(part.photo, face.photo) for part, face in zip(batch.split(), faces, strict=True))
    assert torch.equal(collate_faces(faces).stylized, batch.photo / 255)


@pytest.mark.parametrize("size", [128, 256])
def test_random_flip_affine_keeps_images_and_geometry_in_register(size):
    landmarks = torch.tensor(TEMPLATE * size).float()
    centers = torch.arange(size) + 0.5
    squared_distance = (centers - landmarks[0, 0]) ** 2 + (centers[:, None] - landmarks[0, 1]) ** 2
    blob = (1 - squared_distance / 25).clamp(min=0).expand(16, 3, size, size)  # on the left eye
    geometry = torch.tensor(FaceGeometry.from_landmarks(TEMPLATE * size).to_array()).float().expand(16, 7, 2)
    result = random_flip_affine(FaceBatch(blob, 1 - blob, blob[:, :1], FaceGeometry.from_array(geometry)), Rng(0))
    weights = result.photo[:, 0] / result.photo[:, 0].sum((1, 2), keepdim=True)
    centroids = torch.stack([weights.sum(1) @ centers, weights.sum(2) @ centers], 1)
    distances, eye_indices = (result.geometry.landmarks[:, :2] - centroids[:, None]).norm(dim=2).min(1)
    assert distances.max() < 0.1 and set(eye_indices.tolist()) == {0, 1}  # a flip makes it the right eye
    assert torch.allclose(result.stylized, 1 - result.photo, atol=1e-5)
    assert torch.equal(result.valid_mask, result.photo[:, :1])
