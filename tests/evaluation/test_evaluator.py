import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from fdnn import FDNN
from fdnn.cli.main import main
from fdnn.errors import FDNNError
from fdnn.evaluation import evaluator
from fdnn.evaluation.evaluator import EvaluationOptions, evaluate_model
from fdnn.evaluation.metric_models import crop_face_region
from fdnn.hub.cards import make_model_card
from fdnn.io.images import to_float_tensor
from fdnn.models.pretrained import ModelConfig
from tests.evaluation.fakes import PixelMetricModels
from tests.helpers import PHOTOS


def evaluate_pixel_metrics(model, dataset, **options):
    return evaluate_model(
        model.to_variant("fast"), str(dataset), EvaluationOptions(use_metric_models=False, **options)
    )[0]


def test_evaluate_command_reports_by_style_and_records_results_for_the_card(model, pairs, tmp_path):
    model.save_pretrained(tmp_path / "model")
    argv = ["--model", str(tmp_path / "model"), "--json", str(tmp_path / "r.json"), "--no-judges", "--record", "Tiny"]
    argv += ["--seen", "pencil", "oil"]
    assert main(["evaluate", "--dataset", str(pairs), *argv]) == 0
    results = json.loads((tmp_path / "r.json").read_text())
    styles = results["styles"]
    assert results["face_size"] == 512
    assert list(styles) == ["pencil", "oil", "ink"]
    assert list(results["groups"]) == ["a", "b"]
    assert results["seen"]["psnr"] == pytest.approx((styles["pencil"]["psnr"] + styles["oil"]["psnr"]) / 2, abs=1e-3)
    assert results["unseen"] == styles["ink"]
    assert styles["ink"]["psnr"] > results["input_unchanged"]["unseen"]["psnr"] + 3
    assert (tmp_path / "r-sheet.png").exists()
    card = make_model_card("me/fdnn", FDNN.from_pretrained(tmp_path / "model").config.results, {})
    assert f"| seen | 4 | {results['seen']['psnr']:.1f} |" in card


def test_evaluate_model_counts_the_bundled_generators_procedural_styles_as_seen(model, pairs):
    results = evaluate_pixel_metrics(model, pairs, row_count=1)
    assert results["seen"]["face_count"] == 3 and "unseen" not in results


def test_evaluate_model_limits_rows_per_style_and_overrides_seen_styles(model, pairs):
    results = evaluate_pixel_metrics(model, pairs, row_count=1, seen_styles=["ink"])
    assert (results["seen"]["face_count"], results["unseen"]["face_count"]) == (1, 2)
    assert results["seen"] == results["styles"]["ink"]


def test_evaluate_model_treats_unstylized_photos_as_photographs(model):
    results = evaluate_pixel_metrics(model, PHOTOS, split="train", row_count=1)
    assert results["input_unchanged"]["styles"]["photograph"]["psnr"] == 60
    assert "seen" not in results and "unseen" not in results


def test_evaluate_model_misaligns_input_and_photo_identically(model):
    results = evaluate_pixel_metrics(model, PHOTOS, split="train", row_count=1, misalign=True)
    assert results["input_unchanged"]["styles"]["photograph"]["psnr"] == 60


def test_evaluate_model_stylizes_photos_as_make_dataset_does(model, pairs):
    actual = evaluate_pixel_metrics(model, PHOTOS, split="train", row_count=1, styles=["pencil"])
    expected = evaluate_pixel_metrics(model, pairs, row_count=1)
    assert actual["styles"]["pencil"] == pytest.approx(expected["styles"]["pencil"], abs=0.01)


@pytest.mark.parametrize(("first_row", "message"), [(100, "no faces to evaluate"), (-1, "first_row must be 0 or more")])
def test_evaluate_model_rejects_first_row_outside_the_split(model, pairs, first_row, message):
    with pytest.raises(FDNNError, match=message):
        evaluate_pixel_metrics(model, pairs, first_row=first_row)


class UpscalingModel:
    """Returns its input at 512 pixels, plus a checkerboard that cancels out at 128 pixels."""

    image_size, face_size = 128, 512
    generator = SimpleNamespace(config=ModelConfig())

    def __init__(self, amplitude):
        self.pattern = amplitude * (2 * ((np.indices((512, 512)) // 2).sum(0) % 2)[..., None] - 1)

    def resolve_strength(self, strength):
        return strength

    def restore_crops(self, crops, strength):
        upsampled = (np.array(crop.resize((512, 512), Image.Resampling.LANCZOS)) for crop in crops)
        return [Image.fromarray((pixels + self.pattern).clip(0, 255).astype(np.uint8)) for pixels in upsampled]


class SkinColorModel(UpscalingModel):
    """Returns a uniform image in the requested color."""

    def restore_crops(self, crops, strength, skin_color=(0, 0, 0)):
        return [Image.new("RGB", (512, 512), tuple(skin_color)) for _ in crops]


def test_evaluate_model_passes_each_photos_cheek_color_as_hint(pairs):
    options = (EvaluationOptions(use_metric_models=False, skin_color_hint=value) for value in (False, True))
    without_hint, with_hint = (evaluate_model(SkinColorModel(0), str(pairs), option)[0] for option in options)
    assert with_hint["skin_color_hint"] and "skin_color_hint" not in without_hint
    for group in "ab":
        assert with_hint["groups"][group]["cheek_delta_e"] < 0.6  # rounding to 8 bits
        assert without_hint["groups"][group]["cheek_delta_e"] > 30


class SharpnessMetricModels(PixelMetricModels):
    """Its features for the kernel distance depend on the mean horizontal gradient."""

    def embed_dinov2_crops(self, crops):
        assert {crop.size for crop in crops} == {(168, 168)}
        gradients = to_float_tensor(crops).diff(dim=3).abs().mean((1, 2, 3))
        return torch.stack([50 * gradients, torch.ones(len(crops))], 1)

    def embed_dinov2(self, faces, size=112):
        return self.embed_dinov2_crops([crop_face_region(face, 168) for face in faces])


def test_evaluate_model_uses_the_full_size_output_only_for_the_kernel_distance(monkeypatch):
    monkeypatch.setattr(evaluator, "MetricModels", lambda cache_path: SharpnessMetricModels())
    options = EvaluationOptions(split="train", reference=str(PHOTOS), use_input_baseline=False)
    exact, textured = (evaluate_model(UpscalingModel(amplitude), str(PHOTOS), options)[0] for amplitude in (0, 60))
    assert (exact["face_size"], exact["reference"]) == (512, "photos")
    assert "input_unchanged" not in exact
    exact, textured = exact["styles"]["photograph"], textured["styles"]["photograph"]
    assert exact["psnr"] == 60
    assert textured["psnr"] > 25  # only clipping remains; the pattern itself is at 12.6 dB
    assert exact["kernel_distance"] < 0.1
    assert textured["kernel_distance"] > 5


def test_evaluate_model_computes_no_paired_metrics_for_unpaired_rows(monkeypatch):
    monkeypatch.setattr(evaluator, "MetricModels", lambda cache_path: PixelMetricModels())
    options = EvaluationOptions(split="train", unpaired=True)
    results, image_grid = evaluate_model(UpscalingModel(0), str(PHOTOS), options)
    assert results["styles"] == {"art": {"face_count": 2, "rank1_identification": 1, "photo_classification_rate": 1}}
    assert image_grid.size == (2 * 128, 2 * 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "ffhq", "use_metric_models": False}, "--reference needs DINOv2"),
        ({"unpaired": True, "styles": ["oil"]}, "--styles applies to photos"),
        ({"skin_color_hint": True, "unpaired": True}, "--skin-color-hint needs an aligned photo"),
        ({"gallery_size": 0}, "gallery_size must be 1 or more"),
    ],
)
def test_evaluation_options_reject_invalid_values(options, message):
    with pytest.raises(FDNNError, match=message):
        EvaluationOptions(**options)
