"""Destylization of a video in two passes: the first finds the tracks, and the second restores them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import NoFaceError
from ..options import validate_selection
from ..parallel import divide_torch_threads, prefetch_items
from ..pipeline import FDNN
from ..restoration import ContextFunction, classify_faces
from .frames import DEFAULT_CRF, VideoOptions
from .rendering import TrackRenderer
from .tracking import FaceTracker
from .tracks import assign_face_indices
from .transcode import open_source, report_progress, write_output

FAST_VARIANT_HINT = "--variant fast is several times as fast, with softer faces."


def destylize_video(
    model: FDNN,
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    start: float = 0.0,
    end: float | None = None,
    crf: int = DEFAULT_CRF,
    max_faces: int | None = None,
    face_indices: Sequence[int] | None = None,
    **restore_options: Any,
) -> dict[int, int]:
    """Writes the video or animation `source` to `target`, in the format of its suffix, with the faces restored.

    The output holds the input from `start` to `end`, in seconds. `crf` is the encoder's quality, from 0 (best) to 51.
    `face_indices` are those of `assign_face_indices`, and `restore_options` those of `FDNN.resolve_options`.

    Returns, by face index, the number of frames in which a face was left unchanged as a photograph. Raises NoFaceError
    if no frame has a selected face.
    """
    options, runner = model.resolve_options(**restore_options), model.make_stage_runner()
    validate_selection(max_faces, face_indices)
    video = open_source(Path(source), Path(target), VideoOptions(start, end, crf))

    def classify_photo(crop: Image.Image, make_context: ContextFunction) -> bool:
        return classify_faces(runner, [crop], [make_context])[0]

    with divide_torch_threads() as worker_count:
        tracker = FaceTracker(model.detect_faces, classify_photo, runner.image_size)
        tracks = tracker.find_tracks(report_progress(video.read_frames(is_draft=True), video, "Tracking"), worker_count)
        if not tracks:
            raise NoFaceError("No face found in any frame. Check that this is the right video.")
        selected = {x: i for x, i in assign_face_indices(tracks).items() if face_indices is None or i in face_indices}
        if not selected:
            raise NoFaceError(f"No frame has a face at face_indices={face_indices}. Use lower indices, from 0.")
        renderer = TrackRenderer(runner, options, tracks, selected, max_faces)
        frames = prefetch_items(renderer.render_frames(video.read_frames(), worker_count))
        hint = FAST_VARIANT_HINT if model.refiner or model.upscaler else None
        frames = report_progress(frames, video, "Restoring", hint)
        write_output(video, frames, Path(target), video.metadata.mark_synthetic())
    return dict(sorted(renderer.unchanged_frame_counts.items()))
