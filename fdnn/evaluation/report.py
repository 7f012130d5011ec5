"""Evaluation results as Markdown tables and as files. Model cards import this module, so its imports are light."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.ExifTags import Base as ExifTag

from ..errors import FDNNError
from ..io.files import atomic_write
from ..io.images import save_image
from ..io.metadata import Metadata

type MetricRows = dict[str, dict[str, float]]  # row label -> metric key -> value

INPUT_BASELINE_KEY = "input_unchanged"
# What identifies the files of an earlier evaluation, which are the only ones that a report replaces.
REPORT_KEYS = frozenset({"dataset", "split", "strength", "styles"})
GRID_DESCRIPTION = "fdnn evaluation grid"
# Metric key -> column title and value format.
COLUMNS = {
    "face_count": ("Faces", "{:,}"),
    "psnr": ("PSNR", "{:.1f}"),
    "ssim": ("SSIM", "{:.3f}"),
    "rank1_identification": ("Rank-1", "{:.0%}"),
    "cross_style_top5": ("Cross-style top-5", "{:.0%}"),
    "dinov2_distance": ("DINOv2 distance", "{:.2f}"),
    "kernel_distance": ("Kernel distance", "{:.1f}"),
    "photo_classification_rate": ("Photo classification rate", "{:.0%}"),
    "cheek_delta_e": ("Cheek ΔE", "{:.1f}"),
    "cheek_delta_l": ("Cheek ΔL*", "{:+.1f}"),
}
# The keys under which release 0.1.0 recorded the same metrics in a model's config.
VERSION_1_METRIC_KEYS = {
    "faces": "face_count",
    "identity": "rank1_identification",
    "consistency": "cross_style_top5",
    "look_error": "dinov2_distance",
    "photo_rate": "photo_classification_rate",
    "skin_error": "cheek_delta_e",
    "skin_lightness": "cheek_delta_l",
}


def format_metrics_table(rows: MetricRows) -> str:
    """A Markdown table with one column for each metric that occurs in `rows`, under a current or a version-1 key."""
    rows = {
        label: {VERSION_1_METRIC_KEYS.get(key, key): value for key, value in row.items()} for label, row in rows.items()
    }
    keys = [key for key in COLUMNS if any(key in row for row in rows.values())]
    lines = [["", *(COLUMNS[key][0] for key in keys)], ["---"] * (len(keys) + 1)]
    for label, row in rows.items():
        lines.append([label, *(COLUMNS[key][1].format(row[key]) if key in row else "" for key in keys)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def flatten_results(results: dict[str, Any], *, include_styles: bool = False) -> MetricRows:
    """Table rows for the results of `evaluate_model`, each followed by its input baseline if there is one.

    The `seen` and `unseen` rows replace the per-style rows, unless `include_styles` is set.
    """

    def flatten_summary(summary: dict[str, Any]) -> MetricRows:
        pooled = {key: summary[key] for key in ("seen", "unseen") if key in summary}
        return (summary["styles"] if include_styles or not pooled else {}) | pooled | summary.get("groups", {})

    baseline_rows = flatten_summary(results[INPUT_BASELINE_KEY]) if INPUT_BASELINE_KEY in results else {}
    rows: MetricRows = {}
    for label, row in flatten_summary(results).items():
        rows[label] = row
        if label in baseline_rows:
            rows[f"{label}, input baseline"] = baseline_rows[label]
    return rows


def _is_report_json(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and content.keys() >= REPORT_KEYS


def _is_report_grid(path: Path) -> bool:
    try:
        with Image.open(path, formats=("PNG", "JPEG")) as image:
            return image.getexif().get(ExifTag.ImageDescription) == GRID_DESCRIPTION
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def _resolve_grid_path(json_path: Path | None, grid_path: Path | None) -> Path | None:
    return grid_path or (json_path and json_path.parent / f"{json_path.stem}-sheet.png")


def check_report_paths(json_path: Path | None, grid_path: Path | None) -> None:
    """Raises FDNNError if `write_report` would replace anything but the same kind of file from an evaluation."""
    grid_path = _resolve_grid_path(json_path, grid_path)
    if json_path and grid_path and json_path.resolve() == grid_path.resolve():
        raise FDNNError(f"--json and --sheet are both {json_path}. Name two files.")
    for flag, path, is_report_file in (("--json", json_path, _is_report_json), ("--sheet", grid_path, _is_report_grid)):
        if path and os.path.lexists(path) and (path.is_symlink() or not path.is_file() or not is_report_file(path)):
            raise FDNNError(
                f"{path} already exists and is not an output of `fdnn evaluate`. "
                f"Move or delete it, or name another file with {flag}."
            )


def write_report(
    results: dict[str, Any], image_grid: Image.Image, *, json_path: Path | None = None, grid_path: Path | None = None
) -> None:
    """Prints the table and writes the requested files. By default the image grid goes beside the JSON file."""
    table = format_metrics_table(flatten_results(results, include_styles=True))
    # The column titles contain "Δ", which a redirected stdout in a legacy code page cannot encode.
    encoding = sys.stdout.encoding or "utf-8"
    print(table.encode(encoding, "replace").decode(encoding))
    check_report_paths(json_path, grid_path)
    if json_path:
        with atomic_write(json_path) as temporary_path:
            temporary_path.write_text(json.dumps(results, indent=2) + "\n", "utf-8")
    if grid_path := _resolve_grid_path(json_path, grid_path):
        save_image(image_grid, grid_path, Metadata(description=GRID_DESCRIPTION).mark_synthetic())
