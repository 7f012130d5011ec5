"""The arguments of the `fdnn` command. This module imports no library, so that `--help` answers at once."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..version import __version__

BUNDLED_MODEL_NAME = "shipped"


def parse_positive_int(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {value}")
    return value


def parse_indices(text: str) -> list[int]:
    """Parses one index, or several that are separated by commas."""
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"must be integers from 0, not {text!r}; name input files before this flag")
    return [int(part) for part in text.split(",")]


class FlattenAction(argparse.Action):
    """Stores the concatenation of the lists that the argument's `type` returns."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [item for items in values for item in items])


# Keyword arguments of `FDNN.destylize` and `destylize_video`, with the `add_argument` settings of their flags.
DESTYLIZE_OPTIONS: dict[str, dict[str, Any]] = {
    "strength": {"type": float, "help": "from 0 (faithful) to 1 (most photographic)"},
    "max_faces": {"type": parse_positive_int, "help": "restore only this many faces, largest first"},
    "face_indices": {
        "type": parse_indices,
        "nargs": "+",
        "action": FlattenAction,
        "metavar": "INDEX",
        "help": "restore only these faces; 0 is the largest",
    },
    "face_size": {"type": int, "metavar": "PIXELS", "help": "128, 256 or 512 (default: 512; 128 if fast)"},
    "seed": {"type": int, "default": 0, "help": "another seed gives another plausible face (default: 0)"},
    "skin_color": {"metavar": "COLOR", "help": "the person's skin color, such as '#8d5524' (default: estimated)"},
    "hair_color": {"metavar": "COLOR", "help": "the hair color, such as black"},
    "eye_color": {"metavar": "COLOR", "help": "the iris color, such as 'rgb(80, 120, 160)'"},
    "force": {"action": "store_true", "help": "also restore faces that are classified as photographs"},
}
# The same for the keyword arguments that only `destylize_video` and `transform_video` take.
VIDEO_OPTIONS: dict[str, dict[str, Any]] = {
    "start": {"type": float, "default": 0.0, "metavar": "SECONDS", "help": "skip a video's first SECONDS"},
    "end": {"type": float, "metavar": "SECONDS", "help": "stop at this time of the input video"},
    "crf": {"type": int, "default": 17, "metavar": "N", "help": "video quality, from 0 (best) to 51 (default: 17)"},
}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=BUNDLED_MODEL_NAME, help="a directory or a Hub id (default: the bundled weights)")
    add("--variant", default="quality", help="quality (the default), or fast: the 128-pixel generator alone")
    add("--finder", help="another face detector: a directory or a Hub id")
    add("--device", help="cpu, cuda or mps (default: the fastest available)")
    add("--backend", choices=["torch", "onnxruntime"], help="default: onnxruntime on a CPU, where it is installed")


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("fdnn-out"), help="the output directory (default: fdnn-out)")
    add("--overwrite", action="store_true", help="replace fdnn's earlier outputs; never an input or any other file")


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, metavar="FILE|DIRECTORY")
    parser.add_argument("--png", action="store_true", help="write lossless PNG for JPEG inputs too")
    add_output_arguments(parser)
    for name, settings in VIDEO_OPTIONS.items():
        parser.add_argument(f"--{name}", **settings)


def add_dataset_argument(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dataset", required=True, help="a Hub id or ID:CONFIG, a `datasets` directory or a directory of images")
    add("--stylized-column", metavar="NAME", help="the column, subdirectory or half (A or B) with the stylized images")
    add("--photo-column", metavar="NAME", help="the column, subdirectory or half (A or B) with the photos")


def add_destylize_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    add_model_arguments(parser)
    add = parser.add_argument
    for name, settings in DESTYLIZE_OPTIONS.items():
        add(f"--{name.replace('_', '-')}", **settings)
    add("--comparison", action="store_true", help="also write each image before and after, side by side")
    add("--aligned", action="store_true", help="each image is already an aligned face crop")
    add(
        "--eyes",
        type=float,
        nargs=4,
        action="append",
        metavar=("X0", "Y0", "X1", "Y1"),
        help="a face's eyes, the one on the left first; repeat it for each face",
    )


def add_stylize_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    add = parser.add_argument
    add("--style", required=True, help="pencil, ink, cel, brush, oil, watercolour, halftone, tinted, or a stylizer")
    add("--seed", type=int, default=0, help="seeds the random style parameters")


def add_make_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_argument(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, help="a new directory")
    add("--styles", nargs="+", required=True, help="names of procedural styles, or stylizer files")
    add("--test-styles", nargs="+", default=[], help="additional styles, for the test split only")
    add("--train-rows", type=parse_positive_int, metavar="N", help="use the first N training faces")
    add("--test-rows", type=parse_positive_int, metavar="N", help="use the first N test and validation faces")
    add("--size", type=int, default=128, choices=range(64, 1025, 32), metavar="PIXELS", help="a multiple of 32")


def add_pack_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_argument(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, help="a new file")
    add("--rows", type=parse_positive_int, metavar="N", help="use the first N rows of each split")
    add("--size", type=parse_positive_int, default=128, metavar="PIXELS")
    add("--quality", type=int, default=85, choices=range(1, 101), metavar="1-100", help="WebP quality")


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    """Each field of `EvaluationOptions` is the `dest` of one flag."""
    add_dataset_argument(parser)
    add_model_arguments(parser)
    add = parser.add_argument
    add("--json", type=Path, help="write the metrics to this file")
    add("--sheet", type=Path, help="write the image grid to this file (default: beside the JSON)")
    add("--record", metavar="TITLE", help="also store the metrics in the model's config, for its card")
    add("--split", default="test")
    add("--first-row", type=int, default=0, metavar="N", help="skip N rows")
    add("--rows", dest="row_count", type=parse_positive_int, metavar="N", help="faces per style (default: all)")
    add("--styles", nargs="+", default=[], help="stylize plain photos in these styles, as make-dataset would")
    add("--seen", dest="seen_styles", nargs="*", help="the training styles (default: the dataset's, or the paper's)")
    add("--strength", type=float)
    add("--skin-color-hint", action="store_true", help="pass each photo's mean cheek color as skin_color")
    add("--misalign", action="store_true", help="shift, rotate and scale each pair, as in the paper's Fig. 8")
    add("--unpaired", action="store_true", help="the images are artworks, not photos")
    add("--reference", metavar="DATASET", help="reference photos for the kernel distance")
    add("--gallery-size", type=parse_positive_int, default=100, metavar="N", help="faces per style for metric models")
    add("--embedding-cache", type=Path, metavar="FILE", help="reuse the metric models' embeddings between runs")
    add("--no-input-baseline", dest="use_input_baseline", action="store_false", help="skip the unchanged inputs")
    add("--no-judges", dest="use_metric_models", action="store_false", help="skip metrics that need the eval extra")


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add_output_arguments(parser)
    add_model_arguments(parser)
    parser.add_argument("--face-size", **DESTYLIZE_OPTIONS["face_size"])
    parser.add_argument("--web", type=Path, metavar="DIRECTORY", help="write a static site there instead; needs npm")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fdnn", description="From portrait back to photograph.")
    parser.add_argument("--version", action="version", version=f"fdnn {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands: list[tuple[str, Callable[[argparse.ArgumentParser], None], str]] = [
        ("destylize", add_destylize_arguments, "Restore every face in images, directories and videos."),
        ("stylize", add_stylize_arguments, "Render images and videos in an artistic style."),
        ("make-dataset", add_make_dataset_arguments, "Build or resume a paired dataset."),
        ("pack", add_pack_arguments, "Pack a dataset into one small file that trains without `datasets`."),
        ("evaluate", add_evaluate_arguments, "Evaluate a model on pairs, photos or artworks."),
        (
            "export",
            add_export_arguments,
            "Write the destylizer and the face detector as ONNX files, or as a static site.",
        ),
    ]
    for name, add_arguments, description in commands:
        subparser = subparsers.add_parser(name, help=description, description=description)
        add_arguments(subparser)
    return parser
