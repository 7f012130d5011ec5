import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save

from fdnn.errors import FDNNError
from fdnn.evaluation import metric_models
from fdnn.evaluation.metric_models import MetricModels, crop_face_region
from fdnn.io.images import to_float_tensor
from tests.evaluation.fakes import make_random_faces


@pytest.fixture
def batch_sizes(monkeypatch):
    """Replaces DINOv2 with the mean color, and returns the size of each batch that it receives."""
    sizes = []

    def run_fake_dinov2(self, crops):
        sizes.append(len(crops))
        return to_float_tensor(crops).mean((2, 3))

    monkeypatch.setattr(metric_models, "find_spec", lambda name: True)
    monkeypatch.setattr(MetricModels, "_run_dinov2", run_fake_dinov2)
    return sizes


@pytest.mark.parametrize("scale", [1, 2, 4])
def test_crop_face_region_scales_the_box_with_the_face(scale):
    face = Image.new("RGB", (128 * scale, 128 * scale))
    face.paste("white", (22 * scale, 35 * scale, 106 * scale, 119 * scale))
    assert np.array_equal(crop_face_region(face, 168), np.full((168, 168, 3), 255))


def test_embed_dinov2_embeds_each_distinct_face_once_in_batches(batch_sizes):
    models, faces = MetricModels(), make_random_faces(30)
    embeddings = models.embed_dinov2(faces + faces[:3])
    assert torch.equal(models.embed_dinov2(faces[::-1]), embeddings[:30].flip(0))
    assert batch_sizes == [25, 5]


def test_metric_models_name_the_missing_package(monkeypatch):
    monkeypatch.setattr(metric_models, "find_spec", lambda name: name != "dlib")
    with pytest.raises(FDNNError, match=r"need dlib\..*--no-judges"):
        MetricModels()


def test_save_cache_merges_the_embeddings_of_concurrent_runs(batch_sizes, tmp_path):
    path, faces = tmp_path / "embeddings.safetensors", make_random_faces(5)
    first, second = MetricModels(path), MetricModels(path)
    expected = torch.cat([first.embed_dinov2(faces[:2]), second.embed_dinov2(faces[2:])])
    first.save_cache()
    second.save_cache()
    assert torch.equal(MetricModels(path).embed_dinov2(faces), expected)
    assert batch_sizes == [2, 3]


@pytest.mark.parametrize("content", [b"notes", save({"weight": torch.ones(1)})], ids=["text", "weights"])
def test_metric_models_reject_a_cache_path_that_holds_another_file(batch_sizes, tmp_path, content):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(FDNNError, match="not an embedding cache"):
        MetricModels(path)
