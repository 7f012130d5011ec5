"""The subcommands of `fdnn`. Each imports its own dependencies when it runs, which keeps startup fast."""

import argparse
import hashlib
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import FDNNError
from ..io.files import compute_sha256
from ..io.images import Page, read_pages
from ..models.pretrained import get_default_device
from ..options import parse_seed
from ..pipeline import FDNN
from .arguments import BUNDLED_MODEL_NAME, DESTYLIZE_OPTIONS, VIDEO_OPTIONS
from .destylize import FileDestylizer
from .file_processor import ProcessFunction, run_jobs, write_main_output
from .jobs import Job, plan_jobs
from .output_directory import Record, StageFunction, open_output_directory


def load_model(args: argparse.Namespace, **overrides: Any) -> FDNN:
    device = args.device or get_default_device()
    options = {"variant": args.variant, "finder": args.finder, "device": device, "backend": args.backend}
    return FDNN.from_pretrained(None if args.model == BUNDLED_MODEL_NAME else args.model, **options | overrides)


def compute_model_digest(model: FDNN) -> str:
    """Covers the weights and the configs, wherever they were loaded from."""
    digest = hashlib.sha256(repr([network.config for network in model.get_components().values()]).encode())
    for tensor in model.state_dict().values():
        # A copy, because a tensor that NumPy has shared no longer runs on ONNX Runtime.
        digest.update(tensor.to("cpu", copy=True).numpy().tobytes())
    return digest.hexdigest()


def process_files(
    args: argparse.Namespace,
    process_image: ProcessFunction,
    process_video: Callable[..., None],
    settings: object,
    has_crops: bool = False,
) -> int:
    """`process_video` also takes the `VIDEO_OPTIONS`. `settings` are the other values that determine an output."""
    video_options = {name: getattr(args, name) for name in VIDEO_OPTIONS}

    def process_job(job: Job, stage_file: StageFunction) -> None:
        if job.is_video:
            process_video(job, stage_file, **video_options)
        else:
            process_image(job, stage_file)

    with open_output_directory(args.output, args.overwrite) as directory:
        plan = plan_jobs(args.inputs, directory, args.png, has_crops)
        return run_jobs(plan, directory, process_job, lambda job: repr((settings, job.is_video and video_options)))


def run_destylize(args: argparse.Namespace) -> int:
    model = load_model(args)
    options = {name: getattr(args, name) for name in DESTYLIZE_OPTIONS}
    model.validate_options(**options)
    eyes = args.eyes and [(pair[:2], pair[2:]) for pair in args.eyes]
    destylizer = FileDestylizer(model, options, args.aligned, eyes, args.comparison)
    settings = compute_model_digest(model), options, args.aligned, eyes, args.comparison
    return process_files(args, destylizer.process_image, destylizer.process_video, settings, has_crops=True)


def run_stylize(args: argparse.Namespace) -> int:
    from ..styles.registry import load_styles, stylize_image
    from ..styles.rng import Rng

    device, seed = get_default_device(), parse_seed(args.seed)
    ((style_name, style),) = load_styles([args.style], device).items()

    def apply_style(image: Image.Image) -> Image.Image:
        return stylize_image(image, style, Rng(seed, device=device))  # a new Rng, so that all frames have one style

    def process_image(job: Job, stage_file: StageFunction) -> None:
        pages = (Page(apply_style(page.image), page.metadata) for page in read_pages(job.input_path))
        write_main_output(job, pages, stage_file)

    def process_video(job: Job, stage_file: StageFunction, **video_options: Any) -> None:
        from ..video import transform_video

        transform_video(job.input_path, stage_file(job.output_name), apply_style, **video_options)

    style_path = Path(args.style)
    weights_paths = [style_path] if style_path.is_file() else sorted(style_path.glob("*.safetensors"))
    return process_files(args, process_image, process_video, (style_name, seed, *map(compute_sha256, weights_paths)))


def run_make_dataset(args: argparse.Namespace) -> None:
    from ..data.build import make_dataset
    from ..data.layouts import PairColumns

    columns = PairColumns(args.stylized_column, args.photo_column)
    make_dataset(
        args.dataset,
        args.output,
        args.styles,
        args.test_styles,
        args.train_rows,
        args.test_rows,
        args.size,
        columns=columns,
    )


def run_pack(args: argparse.Namespace) -> None:
    from ..data.build import pack_dataset
    from ..data.layouts import PairColumns

    columns = PairColumns(args.stylized_column, args.photo_column)
    pack_dataset(args.dataset, args.output, args.rows, args.size, args.quality, columns=columns)


def run_evaluate(args: argparse.Namespace) -> None:
    from ..data.layouts import PairColumns
    from ..evaluation.evaluator import EvaluationOptions, evaluate_model
    from ..evaluation.report import check_report_paths, flatten_results, write_report

    if args.record and not Path(args.model).is_dir():
        raise FDNNError(f"--record writes into the model's config, so --model must be a directory, not {args.model}.")
    options = EvaluationOptions(**{field.name: getattr(args, field.name) for field in fields(EvaluationOptions)})
    check_report_paths(args.json, args.sheet)  # before an evaluation that may take hours
    model = load_model(args)
    columns = PairColumns(args.stylized_column, args.photo_column)
    results, image_grid = evaluate_model(model, args.dataset, options, columns)
    write_report(results, image_grid, json_path=args.json, grid_path=args.sheet)
    if args.record:
        stored_model = FDNN.from_pretrained(args.model, backend="torch")  # whatever --finder and --variant are
        stored_model.config.results[args.record] = flatten_results(results)
        stored_model.save_pretrained(args.model)


def run_export(args: argparse.Namespace) -> None:
    if args.web and args.face_size:
        raise FDNNError(f"--face-size {args.face_size} applies only to the ONNX files. Omit it with --web.")
    model = load_model(args, device="cpu", backend="torch")
    with (
        open_output_directory(args.web or args.output, args.overwrite) as directory,
        directory.write_files(Record(group=".web" if args.web else ".onnx")) as stage_file,
    ):
        (export_directory := directory.staging_directory / "export").mkdir()
        if args.web:
            from ..export.web import export_site

            paths = export_site(model, export_directory)
        else:
            from ..export.onnx import export_pipeline

            paths = export_pipeline(model, export_directory, face_size=args.face_size)
        names = [path.relative_to(export_directory).as_posix() for path in paths]
        for name, path in zip(names, paths, strict=True):
            path.rename(stage_file(name))
    if args.web:
        print(f"{len(names)} files written to {args.web}. Serve that directory with any static web server.")
    else:
        print(*(f"{args.output / name}: matches PyTorch" for name in names), sep="\n")


COMMANDS: dict[str, Callable[[argparse.Namespace], int | None]] = {
    "destylize": run_destylize,
    "stylize": run_stylize,
    "make-dataset": run_make_dataset,
    "pack": run_pack,
    "evaluate": run_evaluate,
    "export": run_export,
}
