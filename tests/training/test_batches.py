import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fdnn.image_pool import LazyImagePool
from fdnn.styles.neural import apply_stylizer
from fdnn.styles.ops import sample_images
from fdnn.styles.rng import Rng
from fdnn.training.batches import BatchGenerator, TrainingData
from fdnn.training.context import TrainingContext
from fdnn.training.loader import FaceReader, ReadRequest
from tests.helpers import PHOTOS
from tests.training.helpers import make_config


def make_batches(*arguments, **options):
    return BatchGenerator(make_config(*arguments), TrainingContext(), **options)


@pytest.fixture(scope="module")
def batches(style_arguments):
    return make_batches(*style_arguments)


def test_batch_does_not_depend_on_earlier_batches(style_arguments):
    uninterrupted, resumed = make_batches(*style_arguments), make_batches(*style_arguments)
    for count in (6, 8):  # the crops of step 0 are reused at step 60
        uninterrupted.make_batch(count, 0, Rng(0))
    assert torch.equal(*(batches.make_batch(8, 60, Rng(60)).stylized for batches in (uninterrupted, resumed)))


def test_steps_of_one_block_get_different_images(style_arguments):
    batches = make_batches(*style_arguments, "--ahead", 3)
    images = torch.cat([batches.make_batch(count, step, Rng(step)).stylized for step, count in enumerate((8, 6, 8))])
    assert len(images) == 22
    assert len(images.flatten(1).unique(dim=0)) >= 20  # a single-style network can get the same photo twice


def test_data_loader_prefetches_every_read_once(style_arguments, monkeypatch):
    monkeypatch.setattr("fdnn.training.batches.CACHE_WINDOW_STEPS", 12)
    batches, requests, read_faces = make_batches(*style_arguments, "--ahead", 2), [], FaceReader.read_faces
    monkeypatch.setattr(batches, "_stylize_with_autocast", lambda source, photos, rng: photos)
    monkeypatch.setattr(
        FaceReader, "read_faces", lambda self, request: requests.append(request) or read_faces(self, request)
    )
    for step in range(6):
        batches.make_batch(8, step, Rng(step))
    planned = [request for step in (0, 2, 4) for request in batches._plan_requests(step, 0)]
    assert requests == planned and len(set(requests)) == len(requests)


def test_larger_photos_are_stylized_after_downsampling(style_arguments):
    batches = make_batches(*style_arguments, source_weights={"single_style": 1}, photo_size=128)
    faces = batches.make_batch(2, 0, Rng(0))
    assert (faces.photo.shape[3], faces.valid_mask.shape[3], faces.stylized.shape[3]) == (128, 128, 64)
    downsampled = F.interpolate(faces.photo, 64, mode="bicubic", antialias=True).clamp(0, 1)
    expected = apply_stylizer(batches.sampler.single_style_networks[0], downsampled, Rng(0))
    torch.testing.assert_close(faces.stylized, expected, atol=1e-3, rtol=0)
    assert batches.make_validation_batches()["single_style"].stylized.shape[3] == 64


def test_pairs_alone_are_used_as_stored(pairs):
    batches = make_batches("--dataset", pairs, "--size", 32)
    (dataset,) = batches.paired_datasets
    stored = dataset.take(range(len(dataset))).stylized
    assert all(any(torch.equal(image, row) for row in stored) for image in batches.make_batch(2, 0, Rng(0)).stylized)


def test_pairs_join_the_available_sources(pairs):
    batches = make_batches("--dataset", pairs, PHOTOS, "--size", 32, photo_size=64)
    assert batches.source_weights == {"procedural": 3, "pairs": 3}
    faces = batches.make_batch(2, 0, Rng(0))
    assert (faces.photo.shape, faces.stylized.shape) == ((2, 3, 64, 64), (2, 3, 32, 32))


def test_art_sources_are_concatenated(batches):
    (source,) = batches.config.art_datasets
    data = TrainingData(make_config("--size", 64, "--art", source, source), TrainingContext())
    assert torch.equal(data.painting_crops, batches.painting_crops.repeat(2, 1, 1, 1))


def test_art_beyond_the_cache_is_loaded_on_access_with_the_same_pixels(batches):
    argv = "--size", 64, "--art", *batches.config.art_datasets, "--cache-gb", 1e-6
    data = TrainingData(make_config(*argv), TrainingContext())
    assert data.artworks[0].load_image() is not data.artworks[0].load_image()
    for name in ("painting_crops", "artwork_images"):
        actual, expected = getattr(data, name), getattr(batches, name)
        assert isinstance(actual, LazyImagePool) and torch.equal(actual[:], expected)
        assert torch.equal(sample_images(actual, 5, Rng(0)), sample_images(expected, 5, Rng(0)))


def test_row_weights_set_sampling_frequencies():
    data = TrainingData(make_config("--size", 32), TrainingContext(), get_row_weights=lambda dataset: [1, 9])
    second_photo = data.photo_datasets[0].take([1]).photo
    photos = data.load_faces(500, 0, paired=False).photo
    assert (photos == second_photo).flatten(1).all(1).float().mean().item() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("weights", [[1], [0, 0], [2, -1], [1, np.nan]])
def test_invalid_row_weights_are_rejected(weights):
    with pytest.raises(ValueError, match="2 finite, non-negative row weights"):
        TrainingData(make_config(), TrainingContext(), get_row_weights=lambda dataset: weights)


@given(step=st.integers(-400, 10**6), count=st.integers(1, 20))
def test_smaller_request_reads_a_prefix(batches, step, count):
    smaller, larger = (batches.reader.read_faces(ReadRequest("photos", step, n, False))[0] for n in (count, 20))
    assert torch.equal(smaller, larger[:count])
