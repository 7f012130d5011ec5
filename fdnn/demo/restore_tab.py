"""The Restore tab. One event sends the portrait and every control to the server, so results arrive in order."""

import hashlib
from typing import Any

import gradio as gr

from ..errors import FDNNError
from ..face.hints import COLOR_NAMES
from ..options import MAX_SEED
from .components import EVENT_OPTIONS, build_examples, make_image_input, read_asset
from .results import write_result
from .service import DemoService, FaceEdits, restore_edited_faces
from .storage import TemporaryImageStore

DEFAULT_FACE_SIZE_CHOICE = "auto"
MAX_ADDED_FACES = 32


def select_image_settings(value: Any, image_id: str) -> dict[str, Any]:
    """Returns a component's `value` only if it was set for `image_id`, so that it does not apply to the next image."""
    return value if isinstance(value, dict) and value.get("imageId") == image_id else {}


def parse_edits(settings: dict[str, Any]) -> FaceEdits:
    match settings:
        case {"disabled": list(indices), "eyes": list(eyes), "force": bool(force)}:
            if len(eyes) > MAX_ADDED_FACES:
                raise FDNNError(f"At most {MAX_ADDED_FACES} faces can be added. Press Undo.")
            return FaceEdits(tuple(index for index in indices if isinstance(index, int)), tuple(eyes), force)
    return FaceEdits()


class RestoreTab:
    """Builds the tab in the current Gradio context. The state of a session is in its browser.

    The viewer's `value` holds the user's edits, and its `result` property the server's response.
    """

    def __init__(self, service: DemoService, store: TemporaryImageStore) -> None:
        self.service, self.store = service, store
        self.controls: dict[str, Any] = {}  # by keyword argument of `DemoService.run_model`
        with gr.Row(elem_id="restore"):
            with gr.Column(scale=3, min_width=300):
                self.viewer = gr.HTML(
                    {},
                    html_template="",
                    js_on_load=read_asset("viewer.js"),
                    elem_id="viewer",
                    markup=f"<style>{read_asset('viewer.css')}</style>{read_asset('viewer.html')}",
                    result=None,
                )
                sources = ["upload", "clipboard", "webcam"]
                placeholder = "Drop a painting or a drawing here, or tap to choose one"
                self.portrait = make_image_input(
                    "Portrait", sources, placeholder=placeholder, show_label=False, elem_id="portrait"
                )
            with gr.Column(scale=2, min_width=300):
                with gr.Column(elem_id="controls"):
                    self._build_controls()
                build_examples("paintings", self.portrait)
        self._bind_events()

    def _build_controls(self) -> None:
        model = self.service.model
        if model.default_strength is not None:
            hint = "0 is faithful, 1 photographic"
            self.controls["strength"] = gr.Slider(
                0, 1, model.default_strength, step=0.05, label="Strength", info=hint, elem_id="strength"
            )
        with gr.Row(visible="latent" in model.generator.input_names, elem_id="seed"):
            self.seed_button = gr.Button("Another version", size="md", min_width=150)
            self.controls["seed"] = gr.Number(0, label="Seed", container=False, minimum=0, scale=0, min_width=80)
        has_hints, script = "hints" in model.generator.input_names, read_asset("colors.js")
        self.colors = gr.HTML(
            {}, html_template="", js_on_load=script, visible=has_hints, elem_id="colors", image_id=None
        )
        with gr.Accordion("More options", open=False):
            variants = [("Quality", "quality"), ("Fast", "fast")]
            self.controls["variant"] = gr.Radio(variants, value="quality", label="Model")
            sizes: list[Any] = [DEFAULT_FACE_SIZE_CHOICE, *model.supported_face_sizes]
            self.controls["face_size"] = gr.Radio(sizes, value=DEFAULT_FACE_SIZE_CHOICE, label="Face size in pixels")

    def _bind_events(self) -> None:
        seed = self.controls["seed"]
        self.seed_button.click(None, seed, seed, js="x => Math.max(0, Math.floor(x)) + 1", api_visibility="private")
        self.viewer.clear(None, outputs=self.portrait, js="() => null", api_visibility="private")
        gr.on(
            [self.portrait.change, self.viewer.input, self.colors.input, *(x.change for x in self.controls.values())],
            self.restore_portrait,
            {self.portrait, self.viewer, self.colors, *self.controls.values()},  # for a set, Gradio passes a dict
            [self.viewer, self.colors],
            trigger_mode="always_last",
            show_progress="minimal",
            show_progress_on=[self.viewer, self.portrait],
            **EVENT_OPTIONS,
        )

    def restore_portrait(self, values: dict[Any, Any]) -> tuple[Any, Any]:
        """Returns updates of the viewer and the colors. A result without "views" leaves the viewer's images."""
        if not (payload := values[self.portrait]):
            return gr.update(result={"views": []}), gr.update(image_id=None)
        try:
            image, metadata = self.store.read_image(payload)
        except FDNNError as error:
            return gr.update(result={"views": [], "error": str(error)}), gr.skip()
        image_id = hashlib.sha256((payload.get("path") or payload["url"]).encode()).hexdigest()
        edits, colors = (select_image_settings(values[x], image_id) for x in (self.viewer, self.colors))
        options = {name: values[control] for name, control in self.controls.items()}
        options |= {name: colors.get(name) for name in COLOR_NAMES}
        # The field accepts any number, and is hidden while there is no result, so an error could not be corrected.
        options["seed"] = min(abs(round(options["seed"] or 0)), MAX_SEED)
        if options["face_size"] == DEFAULT_FACE_SIZE_CHOICE:
            options["face_size"] = None
        try:
            restored, faces = self.service.run_model(
                restore_edited_faces, options.pop("variant"), image, parse_edits(edits), **options
            )
            result = {"imageId": image_id, **write_result(self.store, image, restored, faces, metadata)}
        except FDNNError as error:
            return gr.update(result={"error": str(error)}), gr.skip()
        return gr.update(result=result), gr.update(image_id=image_id)
