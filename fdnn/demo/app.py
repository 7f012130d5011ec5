"""The demo's page, its API endpoint and its server."""

import html
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from ..errors import FDNNError
from ..io.images import EXAMPLES_DIRECTORY
from ..pipeline import FDNN
from .camera_tabs import build_live_tab, build_round_trip_tab
from .components import EVENT_OPTIONS, read_asset
from .restore_tab import RestoreTab
from .service import DemoService, DeviceDecorator
from .storage import MAX_FILE_BYTES, TemporaryImageStore

INTRODUCTION = """# FDNN: portrait to photograph
See a painted or sketched face as a photo."""
LIMITATIONS = """An output is a plausible guess, **not evidence of who someone is**, nor of their skin color. The \
bundled weights were trained on research-only data and are for non-commercial use. Images are deleted within five \
minutes of their last use."""


def _set_visibility_on_select(tab: gr.Tab, component: gr.Image, visible: bool) -> None:
    """Runs in the browser, so it takes effect even when the server is busy or unreachable."""
    script = f"() => ({{__type__: 'update', visible: {str(visible).lower()}}})"
    tab.select(None, outputs=component, js=script, api_visibility="private")


def _build_api_endpoint(service: DemoService, store: TemporaryImageStore) -> None:
    # Gradio names the endpoint's arguments after this function's parameters, in the order of `inputs`.
    def destylize(
        image: Any,
        strength: float | None = None,
        aligned: bool = False,
        eyes: Any = None,
        variant: str = "quality",
        face_size: int | None = None,
        seed: int = 0,
        skin_color: str | None = None,
        hair_color: str | None = None,
        eye_color: str | None = None,
        face_indices: Any = None,
        force: bool = False,
    ) -> tuple[Any, ...]:
        """Restores every face in a portrait. Returns the whole image, each face, and the detections."""
        try:
            portrait, metadata = store.read_image(image)
            result = service.destylize(
                portrait,
                variant or "quality",
                strength=strength,
                aligned=bool(aligned),
                eyes=eyes or None,
                face_size=face_size,
                seed=seed or 0,
                skin_color=skin_color or None,
                hair_color=hair_color or None,
                eye_color=eye_color or None,
                face_indices=face_indices,
                force=force or False,
            )
        except FDNNError as error:
            raise gr.Error(html.escape(str(error), quote=False), print_exception=False) from None  # rendered as HTML
        detections = [
            {"box": face.box, "landmarks": face.landmarks.tolist(), "score": face.score, "is_photo": face.is_photo}
            for face in result.faces
        ]
        is_restored = [bool(force or eyes or not face.is_photo) for face in result.faces]
        face_paths = [
            store.write_image(face.restored, "face.png", metadata.mark_synthetic(is_face_restored))
            for face, is_face_restored in zip(result.faces, is_restored, strict=True)
        ]
        image_path = store.write_image(result.image, "picture.png", metadata.mark_synthetic(any(is_restored)))
        return image_path, face_paths, detections

    with gr.Column(visible=False):
        inputs = [
            gr.Image(label="Portrait"),
            gr.Number(label="Strength"),
            gr.Checkbox(label="Aligned"),
            gr.JSON(label="Eyes"),
            gr.Textbox("quality", label="Variant"),
            gr.Number(label="Face size"),
            gr.Number(0, label="Seed"),
            *(gr.Textbox(label=f"{region} color") for region in ("Skin", "Hair", "Eye")),
            gr.JSON(label="Face indices"),
            gr.Checkbox(label="Force"),
        ]
        outputs = [gr.Image(label="Whole image"), gr.Gallery(label="Faces"), gr.JSON(label="Detections")]
        event_options: dict[str, Any] = EVENT_OPTIONS | {"api_visibility": "public"}
        gr.Button().click(destylize, inputs, outputs, api_name="destylize", **event_options)


def build_page(service: DemoService, store: TemporaryImageStore) -> gr.Blocks:
    """`store` must be open, because each component reads Gradio's directory when it is constructed."""
    gr.set_static_paths([EXAMPLES_DIRECTORY])  # otherwise Gradio would serve copies in the store, which expire
    with gr.Blocks(title="FDNN", analytics_enabled=False) as page:
        gr.Markdown(INTRODUCTION, elem_id="title")
        with gr.Tab("Restore") as restore_tab:
            RestoreTab(service, store)
        with gr.Tab("Round trip") as round_trip_tab:
            build_round_trip_tab(service, store)
        with gr.Tab("Live") as live_tab:
            camera = build_live_tab(service, store)
        # A hidden tab stays mounted and keeps streaming. Unmounting the camera closes the stream and the device.
        for tab in (restore_tab, round_trip_tab, live_tab):
            _set_visibility_on_select(tab, camera, visible=tab is live_tab)
        gr.Markdown(LIMITATIONS)
        _build_api_endpoint(service, store)
    return page.queue(max_size=64, default_concurrency_limit=2, api_open=False)


def make_theme() -> gr.Theme:
    """It has no third-party fonts, and darker hints and labels than Gradio's, for a contrast above 4.5:1."""
    return gr.themes.Soft(font=["system-ui", "sans-serif"], font_mono=["monospace"]).set(
        body_text_color_subdued="*neutral_600",
        body_text_color_subdued_dark="*neutral_300",
        block_label_text_color="*primary_700",
        block_title_text_color="*primary_700",
    )


def launch_page(page: gr.Blocks, **launch_options: Any) -> None:
    """Serves on loopback, unless GRADIO_SERVER_NAME (which a Space sets) or `launch_options` override it."""
    # Gradio's own limit does not cover `data:` URLs, which are a third larger than their file.
    body_limit = Middleware(RequestBodyLimitMiddleware, max_body_size=MAX_FILE_BYTES * 3 // 2)
    page.launch(
        max_file_size=MAX_FILE_BYTES,
        app_kwargs={"middleware": [body_limit]},
        theme=make_theme(),
        head=f"<style>{read_asset('page.css')}</style>",  # `css` would rewrite the selectors in media queries
        footer_links=["api"],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        state_session_capacity=100,  # a session holds its last `data:` URL in memory
        **launch_options,
    )


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise KeyboardInterrupt. Their default action ends the process without cleanup."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        number
        for number in signal.Signals
        if is_main_thread and number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in signal_numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)


def serve_demo(
    model: FDNN, device_decorator: DeviceDecorator | None = None, live_model: FDNN | None = None, **launch_options: Any
) -> None:
    """Serves the demo until the process is interrupted or terminated, then deletes every upload and result."""
    with _interrupt_on_termination(), TemporaryImageStore() as store:
        page = build_page(DemoService(model, device_decorator, live_model), store)
        launch_page(page, prevent_thread_lock=True, **launch_options)
        page.block_thread()
