"""The files of one restoration, and their description for `assets/viewer.js`."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw

from ..io.images import composite_on_white
from ..io.metadata import Metadata
from ..pipeline import RestoredFace
from .service import MAX_FACES, EditedFace
from .storage import TemporaryImageStore

# Longer sides in pixels: the slider's images, and the editor's, which the browser loads only when it is opened.
PREVIEW_SIZE, EDITOR_SIZE = 1400, 4096
MIN_COMPARISON_WIDTH = 1024


def describe_faces(faces: Sequence[EditedFace]) -> str:
    statuses = [face.status for face in faces]
    sentences = ["Drag the line to compare."] if "restored" in statuses else []
    numbers = [str(number) for number, status in enumerate(statuses, 1) if status == "photo"]
    if len(numbers) == 1:
        subject = f"Face {numbers[0]}" if len(faces) > 1 else "This face"
        sentences.append(f"{subject} already looks like a photograph, so it is unchanged.")
    elif numbers:
        sentences.append(f"Faces {', '.join(numbers)} already look like photographs, so they are unchanged.")
    if "skipped" in statuses:
        sentences.append(f"At most {MAX_FACES} faces are restored: turn some off under Edit faces.")
    return " ".join(sentences) or ("Every face is turned off." if faces else "")


def make_comparison(before: Image.Image, after: Image.Image) -> Image.Image:
    """Returns both images with captions: side by side, or stacked if they are much wider than tall."""
    is_stacked = before.width > 1.2 * before.height
    scale = max(1, MIN_COMPARISON_WIDTH / 2 / max(before.size))
    width, height = round(before.width * scale), round(before.height * scale)
    canvas = Image.new("RGB", (width, 2 * height) if is_stacked else (2 * width, height))
    draw, font_size = ImageDraw.Draw(canvas, "RGBA"), max(width, height) // 32
    for index, (image, caption) in enumerate(((before, "Before"), (after, "After: AI-generated with FDNN"))):
        left, top = (0, index * height) if is_stacked else (index * width, 0)
        canvas.paste(image.resize((width, height), Image.Resampling.LANCZOS), (left, top))
        text: dict[str, Any] = {"xy": (left + font_size, top + height - font_size), "anchor": "ls", "text": caption}
        x0, _, x1, _ = draw.textbbox(**text, font_size=font_size)
        bottom = top + height - 0.5 * font_size
        box = (x0 - font_size / 2, bottom - 1.7 * font_size, x1 + font_size / 2, bottom)
        draw.rounded_rectangle(box, font_size / 3, fill=(0, 0, 0, 160))
        draw.text(**text, fill="white", font_size=font_size)
    return canvas


def _make_preview(image: Image.Image, size: int) -> Image.Image:
    preview = image.copy()
    preview.thumbnail((size, size))
    return composite_on_white(preview)


def write_result(
    store: TemporaryImageStore,
    image: Image.Image,
    restored: Image.Image,
    faces: Sequence[EditedFace],
    metadata: Metadata,
) -> dict[str, Any]:
    """Writes the images and returns their paths. A view is a pair for the slider: the whole image, then each face."""

    def write_view(label: str, before: Image.Image, after: Image.Image, is_restored: bool) -> dict[str, Any]:
        after_metadata = metadata.mark_synthetic(is_restored)
        view = {
            "label": label,
            "size": before.size,
            "before": store.write_image(before, "before.jpg", metadata),
            "after": store.write_image(after, "after.jpg", after_metadata),
        }
        if is_restored:
            view["comparison"] = store.write_image(make_comparison(before, after), "comparison.jpg", after_metadata)
        return view

    restored_boxes = [face.face.box for face in faces if face.status == "restored"]
    previews = _make_preview(image, PREVIEW_SIZE), _make_preview(restored, PREVIEW_SIZE)
    views = [write_view("Picture", *previews, bool(restored_boxes))]
    if restored_boxes:  # otherwise the line could start where nothing differs
        views[0]["split"] = (restored_boxes[0][0] + restored_boxes[0][2]) / 2 / image.width
    for number, edited in enumerate(faces, 1):
        if edited.status == "restored" and isinstance(face := edited.face, RestoredFace):
            view = write_view(f"Face {number}" if len(faces) > 1 else "Face", face.crop, face.restored, True)
            views.append(view | {"face": store.write_image(face.restored, "face.png", metadata.mark_synthetic())})
    editor_path = views[0]["before"]
    if max(image.size) > PREVIEW_SIZE:
        editor_path = store.write_image(_make_preview(image, EDITOR_SIZE), "editor.jpg", metadata)
    return {
        "size": image.size,
        "views": views,
        "editor": editor_path,
        "download": store.write_image(restored, "picture.png", metadata.mark_synthetic(bool(restored_boxes))),
        "faces": [{"index": face.index, "box": face.face.box, "status": face.status} for face in faces],
        "message": describe_faces(faces),
    }
