"""The Round trip and Live tabs, which stylize a photographed face and recover it. Their results are never on disk."""

from typing import Any

import gradio as gr

from ..errors import FDNNError, NoFaceError
from ..io.images import composite_on_white
from ..io.metadata import Metadata
from ..styles.procedural import STYLES
from .components import EVENT_OPTIONS, build_examples, format_message, make_image_input
from .service import DemoService
from .storage import ImagePayload, TemporaryImageStore, encode_data_url

ROUND_TRIP_HINT = "Add a photo or a webcam shot. Its face is stylized, then recovered from that alone."
ROUND_TRIP_CAPTION = "Original, stylized, and recovered from the stylized face."
LIVE_HINT = "To start, allow access to the webcam and press Record. Nothing is saved."
NO_STYLE_CHOICE = "none: restore a portrait in view"


def build_round_trip_tab(service: DemoService, store: TemporaryImageStore) -> None:
    message = gr.HTML(format_message(ROUND_TRIP_HINT), elem_id="round-trip-message")
    with gr.Row(elem_id="round-trip-views"):
        view_options: dict[str, Any] = {"interactive": False, "buttons": ["download"], "min_width": 100}
        labels = ("Original", "Stylized", "Recovered")
        views = [gr.Image(label=label, elem_id=label.lower(), **view_options) for label in labels]
    with gr.Row():
        photo = make_image_input("Photo", ["webcam", "upload", "clipboard"], height=260, elem_id="photo")
        with gr.Column():
            style = gr.Radio(list(STYLES), value="pencil", label="Style")
            build_examples("photos", photo)

    def run_round_trip(payload: ImagePayload, style_name: str) -> list[Any]:
        empty_views = [None] * len(views)
        if payload is None or style_name not in STYLES:
            return [format_message(ROUND_TRIP_HINT), *empty_views]
        try:
            image, metadata = store.read_image(payload)
            faces = service.run_round_trip(image, style_name)
        except NoFaceError:
            return [format_message("No face found. Face the camera, or add another photo.", True), *empty_views]
        except FDNNError as error:
            return [format_message(str(error), True), *empty_views]
        urls = map(encode_data_url, faces, (metadata, metadata, metadata.mark_synthetic()))
        files = [{"url": url, "orig_name": f"{label.lower()}.jpg"} for url, label in zip(urls, labels, strict=True)]
        return [format_message(ROUND_TRIP_CAPTION), *files]

    options: dict[str, Any] = {"postprocess": False, "trigger_mode": "always_last", "show_progress_on": photo}
    gr.on([photo.change, style.change], run_round_trip, [photo, style], [message, *views], **options, **EVENT_OPTIONS)


def build_live_tab(service: DemoService, store: TemporaryImageStore) -> gr.Image:
    """Returns the camera component."""
    gr.HTML(format_message(LIVE_HINT))
    message = gr.HTML(elem_id="live-message")
    view = gr.Image(show_label=False, interactive=False, buttons=[], elem_id="live")
    with gr.Row():
        camera = make_image_input("Camera", ["webcam"], streaming=True, elem_id="camera")
        with gr.Column():
            style = gr.Radio([*STYLES, NO_STYLE_CHOICE], value="pencil", label="Style")

    def process_frame(payload: ImagePayload, style_name: str) -> Any:
        try:
            frame, faces = service.process_live_frame(store.read_image(payload)[0], style_name)
        except NoFaceError:
            return gr.skip(), format_message("No face in view. Face the camera, in good light.", True)
        except FDNNError:
            return gr.skip()
        if style_name in STYLES:
            text = ROUND_TRIP_CAPTION
        elif all(face.is_photo for face in faces):
            text = "A real face is left unchanged. Hold up a painting or a drawing."
        else:
            text = "The portrait in view is restored."
        return {"url": encode_data_url(composite_on_white(frame), Metadata().mark_synthetic())}, format_message(text)

    # A stream keeps only its newest frame, so a slow server drops frames. It occupies a worker, so it has its own.
    options: dict[str, Any] = EVENT_OPTIONS | {"concurrency_id": "live", "concurrency_limit": 2, "postprocess": False}
    camera.stream(
        process_frame,
        [camera, style],
        [view, message],
        stream_every=0.1,
        time_limit=20,
        show_progress="hidden",
        **options,
    )
    return camera
