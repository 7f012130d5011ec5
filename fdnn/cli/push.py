"""The command line of `push_to_hub.py`."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..data.layouts import PairColumns
from ..errors import FDNNError
from ..hub.datasets import push_dataset, stage_dataset
from ..hub.models import load_publishable_model
from ..hub.publish import push_model, stage_model
from ..hub.space import push_space, push_static_space, stage_space, stage_static_space


def parse_repo_id(text: str) -> str:
    try:
        validate_repo_id(text)
    except HFValidationError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def build_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("repo_id", type=parse_repo_id, metavar="USER/NAME")
    common.add_argument("--public", action="store_true", help="make it public; check the data's terms first")
    common.add_argument("--dry-run", action="store_true", help="stage the files, and upload nothing")
    common.add_argument("--stage-dir", metavar="DIRECTORY", help="a dry run into this new directory")
    parser = argparse.ArgumentParser("push_to_hub.py", description="Publishes to the Hugging Face Hub.")
    subparsers = parser.add_subparsers(dest="repo_type", required=True)
    model, dataset, space = (subparsers.add_parser(name, parents=[common]) for name in ("model", "dataset", "space"))
    model.add_argument("--source", help="a pipeline, or one trained component (default: the bundled weights)")
    dataset.add_argument("--source", type=Path, required=True, help="pairs: your own, or from `fdnn make-dataset`")
    dataset.add_argument("--stylized-column", help="the column or directory of the portraits, as in training")
    dataset.add_argument("--photo-column", help="the column or directory of the photos")
    space.add_argument("--model", help="a Hub id, or with --static also a directory (default: the bundled weights)")
    hosting = space.add_mutually_exclusive_group()
    hosting.add_argument("--static", action="store_true", help="publish the page that runs in the browser; needs npm")
    hosting.add_argument("--hardware", help="zero-a10g is ZeroGPU (default: the Space's own, or else CPU Basic)")
    return parser


def run_dry_run(stage_files: Callable[[Path], None], staging_path: str | None) -> None:
    staging_directory = Path(staging_path or tempfile.mkdtemp(prefix="fdnn-staged-"))
    if any(staging_directory.glob("*")):
        raise FDNNError(f"--stage-dir {staging_directory} is not empty. Name a new directory.")
    stage_files(staging_directory)
    for path in sorted(staging_directory.rglob("*")):
        if path.is_file():
            print(f"  {path.relative_to(staging_directory)}")
    print(f"Staged in {staging_directory}; nothing was uploaded.")


def run_push(project_directory: Path, args: argparse.Namespace) -> None:
    stage_files: Callable[[Path], None]
    push: Callable[..., str]
    if args.repo_type == "model":
        model = load_publishable_model(args.source)
        stage_files, push = partial(stage_model, model, args.repo_id), partial(push_model, model)
    elif args.repo_type == "dataset":
        columns = PairColumns(args.stylized_column, args.photo_column)
        stage_files, push = partial(stage_dataset, args.source, columns), partial(push_dataset, args.source, columns)
    elif args.static:
        stage_files, push = partial(stage_static_space, args.model), partial(push_static_space, model_source=args.model)
    else:
        if args.model is not None:
            parse_repo_id(args.model)
        stage_files = partial(stage_space, project_directory, args.model, args.hardware)
        push = partial(push_space, project_directory, model_id=args.model, hardware=args.hardware)
    if args.dry_run or args.stage_dir:
        run_dry_run(stage_files, args.stage_dir)
    else:
        print(f"Pushed {push(args.repo_id, public=args.public)} ({'public' if args.public else 'private'}).")


def main(project_directory: Path, argv: Sequence[str] | None = None) -> None:
    """`project_directory` is the clone that a Space is built from."""
    args = build_parser().parse_args(argv)
    try:
        run_push(project_directory, args)
    except (FDNNError, OSError, argparse.ArgumentTypeError) as error:
        sys.exit(f"error: {error}")
