import io
import json
import subprocess
import sys

import pytest
from PIL import Image

from fdnn import FDNNError
from fdnn.evaluation.report import flatten_results, format_metrics_table, write_report

SUMMARY = {"styles": {"oil": {"psnr": 1}}, "seen": {"psnr": 2}, "groups": {"a": {"cheek_delta_e": 3}}}


def test_format_metrics_table_leaves_missing_values_empty():
    table = format_metrics_table({"oil": {"psnr": 18.46, "face_count": 3000}, "art": {"rank1_identification": 0.96}})
    assert table.splitlines() == [
        "|  | Faces | PSNR | Rank-1 |",
        "| --- | --- | --- | --- |",
        "| oil | 3,000 | 18.5 |  |",
        "| art |  |  | 96% |",
    ]


def test_format_metrics_table_reads_version_1_keys():
    row = {"faces": 3000, "psnr": 18.5, "ssim": 0.6746, "skin_error": 11.48, "skin_lightness": 1.31}
    row |= {"identity": 0.9133, "photo_rate": 0.9767, "look_error": 0.1701, "consistency": 1.0}
    expected = "| seen | 3,000 | 18.5 | 0.675 | 91% | 100% | 0.17 | 98% | 11.5 | +1.3 |"
    assert format_metrics_table({"seen": row}).splitlines()[-1] == expected


def test_flatten_results_puts_each_row_above_its_input_baseline():
    rows = flatten_results(SUMMARY | {"input_unchanged": SUMMARY})
    assert list(rows) == ["seen", "seen, input baseline", "a", "a, input baseline"]
    assert list(flatten_results(SUMMARY, include_styles=True)) == ["oil", "seen", "a"]


def test_write_report_prints_to_a_legacy_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    write_report(SUMMARY, Image.new("RGB", (1, 1)))
    stdout.seek(0)
    assert "| a |  | 3.0 |" in stdout.read()


def test_report_import_loads_no_evaluation_dependency():
    heavy_modules = {"datasets", "dlib", "skimage", "transformers", "fdnn.data", "fdnn.evaluation.evaluator"}
    script = f"import sys, fdnn.evaluation.report; print(sorted({heavy_modules} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_write_report_replaces_only_earlier_reports(tmp_path):
    json_path, grid_path, grid = tmp_path / "r.json", tmp_path / "r-sheet.png", Image.new("RGB", (1, 1))
    for split in ("train", "test"):
        write_report(results := SUMMARY | {"dataset": "d", "split": split, "strength": 1}, grid, json_path=json_path)
    assert json.loads(json_path.read_text())["split"] == "test"

    grid.save(grid_path)
    user_content = grid_path.read_bytes()
    with pytest.raises(FDNNError, match=r"r-sheet.png already exists.*--sheet"):
        write_report(results | {"split": "validation"}, grid, json_path=json_path)
    assert grid_path.read_bytes() == user_content and json.loads(json_path.read_text())["split"] == "test"
    for text in ("", "notes", "[1]", '{"styles": {}}'):
        json_path.write_text(text)
        with pytest.raises(FDNNError, match=r"r.json already exists.*--json"):
            write_report(results, grid, json_path=json_path, grid_path=tmp_path / "new.png")
        assert json_path.read_text() == text
