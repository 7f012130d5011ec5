"""Gradio components and event settings that the demo's tabs share."""

import html
from pathlib import Path
from typing import Any

import gradio as gr

from ..io.images import EXAMPLES_DIRECTORY

ASSETS_DIRECTORY = Path(__file__).parent / "assets"
# The page's own events are hidden from the API, and share two workers: one for each core of a small Space.
EVENT_OPTIONS: dict[str, Any] = {"preprocess": False, "api_visibility": "private", "concurrency_id": "model"}


def read_asset(name: str) -> str:
    return (ASSETS_DIRECTORY / name).read_text("utf-8")


def make_image_input(label: str, sources: list[Any], **options: Any) -> gr.Image:
    # Gradio's mirroring would flip the submitted pixels, not only the preview.
    return gr.Image(label=label, sources=sources, webcam_options=gr.WebcamOptions(mirror=False), buttons=[], **options)


def build_examples(directory_name: str, image_input: gr.Image) -> None:
    paths = sorted(map(str, (EXAMPLES_DIRECTORY / directory_name).glob("*.jpg")), reverse=True)
    options: dict[str, Any] = {"cache_examples": False, "api_visibility": "private", "elem_id": directory_name}
    gr.Examples(list(paths), image_input, label="Try an example", **options)


def format_message(text: str, is_error: bool = False) -> str:
    return f'<p class="message" role="{"alert" if is_error else "status"}">{html.escape(text)}</p>'
