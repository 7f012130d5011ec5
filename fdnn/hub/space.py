"""Spaces: a Gradio one that runs `app.py` on a copy of the package, or a static one that runs in the browser."""

import json
import tomllib
from functools import partial
from importlib.metadata import version
from pathlib import Path

from huggingface_hub.errors import RepositoryNotFoundError
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ..errors import FDNNError
from .cards import make_space_card
from .models import load_publishable_model
from .publish import PushTarget, check_push_access, copy_files, translate_hub_errors

SPACE_CONFIG_NAME = "space_config.json"
# A model that lacks one of these uses the bundled one. It never uses the other bundled weights.
FALLBACK_COMPONENTS = frozenset({"detector", "verifier", "face_parser"})
# A Space installs Gradio from `sdk_version` in its card.
PREINSTALLED_PACKAGES = frozenset({"gradio"})
# ZeroGPU is reported to reject torch 2.14 and later. pip selects the torchvision release that matches.
ZERO_GPU_SPECIFIERS = {"torch": ">=2.11,<2.14", "torchvision": ">=0.26"}
# ZeroGPU offers nothing newer than 3.12, and ONNX Runtime has no build for 3.15.
ZERO_GPU_PYTHON_VERSION, PYTHON_VERSION = "3.12", "3.14"
STATIC_CONFIGURATION = {
    "sdk": "static",
    "app_file": "index.html",
    "custom_headers": {  # cross-origin isolation, which WebAssembly threads need
        "cross-origin-embedder-policy": "require-corp",
        "cross-origin-opener-policy": "same-origin",
        "cross-origin-resource-policy": "cross-origin",
    },
}


def is_zero_gpu(hardware: str | None) -> bool:
    return hardware is not None and hardware.startswith("zero")


def read_space_model_id(app_directory: Path) -> str | None:
    """Returns the model that a Space was pushed with, or None for the bundled weights."""
    config_path = app_directory / SPACE_CONFIG_NAME
    return json.loads(config_path.read_text("utf-8"))["model_id"] if config_path.is_file() else None


def list_package_files(project_directory: Path) -> list[Path]:
    """Returns the modules and the package data that pyproject.toml declares. Hidden and stray files are excluded."""
    project = tomllib.loads((project_directory / "pyproject.toml").read_text("utf-8"))
    patterns = ["**/*.py", *project["tool"]["setuptools"]["package-data"]["fdnn"]]
    package_directory = project_directory / "fdnn"
    return sorted(
        path
        for pattern in patterns
        for path in package_directory.glob(pattern)
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(package_directory).parts)
    )


def make_space_requirements(project_directory: Path, hardware: str | None) -> list[str]:
    """Returns the package's requirements, adjusted for a Space on `hardware`."""
    lines = (
        line.partition("#")[0].strip() for line in (project_directory / "requirements.txt").read_text().splitlines()
    )
    requirements = [Requirement(line) for line in lines if line]
    if is_zero_gpu(hardware):
        for requirement in requirements:
            if requirement.name in ZERO_GPU_SPECIFIERS:
                requirement.specifier = SpecifierSet(ZERO_GPU_SPECIFIERS[requirement.name])
    return [str(requirement) for requirement in requirements if requirement.name not in PREINSTALLED_PACKAGES]


def stage_space(project_directory: Path, model_id: str | None, hardware: str | None, output_directory: Path) -> None:
    """Writes the files of a Space that serves `model_id`, or the bundled weights if it is None."""
    paths = list_package_files(project_directory)
    if model_id:
        paths = [path for path in paths if path.suffix != ".safetensors" or path.parent.name in FALLBACK_COMPONENTS]
    copy_files(
        [*paths, project_directory / "app.py", project_directory / "LICENSE"], project_directory, output_directory
    )
    configuration = {
        "sdk": "gradio",
        "sdk_version": version("gradio"),
        "python_version": ZERO_GPU_PYTHON_VERSION if is_zero_gpu(hardware) else PYTHON_VERSION,
        "app_file": "app.py",
    }
    generated_files = {
        SPACE_CONFIG_NAME: json.dumps({"model_id": model_id}) + "\n",
        "requirements.txt": "\n".join(make_space_requirements(project_directory, hardware)) + "\n",
        "README.md": make_space_card(configuration, model_id),
    }
    for name, text in generated_files.items():
        (output_directory / name).write_text(text, "utf-8")


def stage_static_space(model_source: str | None, output_directory: Path) -> None:
    """Writes the site for a Hub id, a directory, or the bundled weights if `model_source` is None."""
    from ..export import web  # it needs the export extra

    web.export_site(load_publishable_model(model_source), output_directory)
    card = make_space_card(STATIC_CONFIGURATION, _get_hub_model_id(model_source))
    (output_directory / "README.md").write_text(card, "utf-8")


def _get_hub_model_id(model_source: str | None) -> str | None:
    return None if model_source is None or Path(model_source).expanduser().exists() else model_source


def _check_space_access(repo_id: str, sdk: str, public: bool) -> PushTarget:
    target = check_push_access("space", repo_id, public=public)
    if target.info and target.info.sdk not in (sdk, None):
        raise FDNNError(
            f"{target.repo_id} is a {target.info.sdk} Space, which this {sdk} Space would replace. "
            "Choose another name, or check --static."
        )
    return target


def _is_model_restricted(target: PushTarget, model_id: str) -> bool:
    try:
        model_info = target.api.model_info(model_id)
    except RepositoryNotFoundError:
        raise FDNNError(
            f"The model {model_id} does not exist. Push it first: push_to_hub.py model {model_id} --public"
        ) from None
    return bool(model_info.private or model_info.gated)


def push_space(
    project_directory: Path,
    repo_id: str,
    *,
    model_id: str | None = None,
    hardware: str | None = None,
    public: bool = False,
) -> str:
    """Uploads the demo in the clone at `project_directory`, and returns the Space's URL.

    If `hardware` is None, an existing Space keeps its own.
    """
    target = _check_space_access(repo_id, "gradio", public)
    with translate_hub_errors():
        needs_token = model_id is not None and _is_model_restricted(target, model_id)
        if needs_token and not (target.info and "HF_TOKEN" in target.api.get_space_secrets(target.repo_id)):
            raise FDNNError(
                f"The Space could not read {model_id}, which is private or gated. Push the model with --public; "
                "or push the Space without --model, give it a read token as its secret HF_TOKEN, and run this again."
            )
        runtime = target.info and target.api.get_space_runtime(target.repo_id)
    # A Space that is building, sleeping or failed has only requested hardware.
    current_hardware = (runtime.requested_hardware or runtime.hardware) if runtime else None
    stage_files = partial(stage_space, project_directory, model_id, hardware or current_hardware)
    url = target.upload(stage_files, ["fdnn/*"], space_sdk="gradio", space_hardware=hardware)
    if target.info and hardware not in (None, current_hardware):
        with translate_hub_errors():
            target.api.request_space_hardware(target.repo_id, hardware)  # type: ignore[arg-type]
    return url


def push_static_space(repo_id: str, *, model_source: str | None = None, public: bool = False) -> str:
    """Uploads what `stage_static_space` writes, and returns the Space's URL."""
    target = _check_space_access(repo_id, "static", public)
    with translate_hub_errors():
        if (model_id := _get_hub_model_id(model_source)) and _is_model_restricted(target, model_id) and public:
            raise FDNNError(
                f"{model_id} is private or gated, and a public static Space would give its weights to every visitor. "
                "Omit --public, or make the model public first."
            )
    delete_patterns = ["models/*", "runtime/*", "examples/*"]
    return target.upload(partial(stage_static_space, model_source), delete_patterns, space_sdk="static")
