import pytest
from PIL import Image

from fdnn.evaluation.accumulator import MetricAccumulator
from fdnn.evaluation.samples import EvaluationSample
from tests.evaluation.fakes import PixelMetricModels, make_random_faces


def test_compute_model_metrics_counts_outputs_that_match_their_subject():
    photos, accumulator = make_random_faces(30), MetricAccumulator()
    for index, photo in enumerate(photos):
        accumulator.add_output(EvaluationSample("correct", photo, photo), photo)
        accumulator.add_output(EvaluationSample("half", photo, photo), photo if index % 2 else photos[index + 1])
    accumulator.compute_model_metrics(PixelMetricModels())
    summary = accumulator.summarize_metrics({"correct": True, "half": False})
    assert (summary["seen"]["rank1_identification"], summary["unseen"]["rank1_identification"]) == (1, 0.5)
    assert summary["seen"]["dinov2_distance"] == pytest.approx(0, abs=1e-4)
    assert summary["unseen"]["dinov2_distance"] > 0.05
    assert 0.5 <= summary["unseen"]["cross_style_top5"] < 0.8


def test_compute_model_metrics_uses_the_first_inputs_as_the_gallery_of_unpaired_artwork():
    faces, accumulator = make_random_faces(6), MetricAccumulator(gallery_size=4)
    for face, output_index in zip(faces, [0, 1, 2, 0, 0, 0], strict=True):
        accumulator.add_output(EvaluationSample("portrait", face, None), faces[output_index])
    accumulator.compute_model_metrics(PixelMetricModels())
    expected = {"face_count": 6, "rank1_identification": 0.75, "photo_classification_rate": 1}
    assert accumulator.summarize_metrics({}) == {"styles": {"portrait": expected}}


def test_summarize_metrics_reports_the_signed_cheek_error_by_group():
    black, white = (Image.new("RGB", (128, 128), color) for color in ("black", "white"))
    accumulator = MetricAccumulator()
    accumulator.add_output(EvaluationSample("ink", black, black, group="lighter"), white)
    accumulator.add_output(EvaluationSample("ink", white, white, group="darker"), black)
    summary = accumulator.summarize_metrics({})
    assert summary["groups"]["lighter"] == pytest.approx({"cheek_delta_e": 100, "cheek_delta_l": 100}, abs=0.01)
    assert summary["groups"]["darker"] == pytest.approx({"cheek_delta_e": 100, "cheek_delta_l": -100}, abs=0.01)
    assert summary["styles"]["ink"]["cheek_delta_l"] == pytest.approx(0, abs=0.01)
