"""Restoration of tracked faces in a stream of frames."""

from collections import Counter, defaultdict
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from ..face.alignment import estimate_similarity_transform, warp_face
from ..io.images import composite_on_white
from ..options import RestorationOptions
from ..parallel import map_parallel, prefetch_items
from ..restoration import GeneratedFace, compose_face_layer, generate_parsed_faces, select_face_size
from ..stages import StageRunner
from .appearance import Appearance, ChangeDetector, Exposure
from .frames import Frame
from .pasting import OversampledLayer
from .tracks import Track


@dataclass(eq=False)
class _TrackState:
    """Planning uses only `change_detector`. It is some frames ahead of compositing, which uses the rest."""

    change_detector: ChangeDetector
    options: RestorationOptions
    appearance: Appearance | None = None
    layer: OversampledLayer | None = None


@dataclass(eq=False)
class _FaceJob:
    """One face in one frame. `crops` are the key crop, if the track is new, and the frame's, if it has `weights`."""

    state: _TrackState
    landmarks: np.ndarray
    neighbor_landmarks: list[np.ndarray]
    opacity: float
    exposure: Exposure
    weights: np.ndarray | None
    crops: list[Image.Image]
    results: Sequence[GeneratedFace] = ()


type _FrameJob = tuple[Frame, list[_FaceJob]]


@dataclass(frozen=True)
class TrackRenderer:
    """Restores the largest `max_faces` of `selected_tracks` in each frame. No mask covers another of `tracks`."""

    runner: StageRunner
    options: RestorationOptions
    tracks: Sequence[Track]
    selected_tracks: Mapping[Track, int]  # with their face indices
    max_faces: int | None = None
    unchanged_frame_counts: Counter[int] = field(default_factory=Counter)  # of photographs, by face index

    def render_frames(self, frames: Generator[Frame], worker_count: int = 1) -> Generator[Frame]:
        """Modifies and yields each of `frames`."""
        with (
            closing(prefetch_items(self._plan_frames(frames))) as planned_jobs,
            closing(map_parallel(self._generate_faces, planned_jobs, worker_count)) as generated_jobs,
        ):
            for frame, jobs in generated_jobs:
                canvas = frame.image if frame.image.mode == "RGB" else frame.image.convert("RGB")
                for job in reversed(jobs):  # the largest face is on top
                    self._paste_face(canvas, job)
                if canvas is not frame.image:
                    canvas.putalpha(frame.image.getchannel("A"))
                yield replace(frame, image=canvas)

    def _plan_frames(self, frames: Generator[Frame]) -> Generator[_FrameJob]:
        tracks_by_first_frame = defaultdict(list)
        for track in self.tracks:
            tracks_by_first_frame[track.first_frame_index].append(track)
        states: dict[Track, _TrackState | None] = {}  # of the visible tracks
        with closing(frames):
            for index, frame in enumerate(frames):
                states = {track: state for track, state in states.items() if index < track.end_frame_index}
                states |= dict.fromkeys(tracks_by_first_frame.pop(index, ()))
                selected = sorted((x for x in states if x in self.selected_tracks), key=lambda x: -x.max_scale)
                image, jobs = composite_on_white(frame.image), []
                for track in selected[: self.max_faces]:
                    if track.is_photo and not self.options.force:
                        self.unchanged_frame_counts[self.selected_tracks[track]] += 1
                    else:
                        jobs.append(self._plan_face(image, index, track, states))
                yield frame, jobs

    def _plan_face(
        self, image: Image.Image, frame_index: int, track: Track, states: dict[Track, _TrackState | None]
    ) -> _FaceJob:
        crops = []
        if (state := states[track]) is None:
            face_size = select_face_size(self.runner, self.options.face_size, track.max_scale)
            state = states[track] = _TrackState(
                ChangeDetector(track.key_crop), replace(self.options, face_size=face_size)
            )
            crops.append(state.change_detector.key_crop)
        all_landmarks = {other: other.landmarks[frame_index - other.first_frame_index] for other in states}
        landmarks = all_landmarks.pop(track)
        affine_matrix = estimate_similarity_transform(landmarks)
        crop = warp_face(image, affine_matrix, self.runner.image_size)
        exposure, weights = state.change_detector.compare_crop(crop, affine_matrix, image.size)
        if weights is not None:
            crops.append(exposure.remove(crop))
        opacity = float(track.opacities[frame_index - track.first_frame_index])
        return _FaceJob(state, landmarks, list(all_landmarks.values()), opacity, exposure, weights, crops)

    def _generate_faces(self, frame_job: _FrameJob) -> _FrameJob:
        for job in frame_job[1]:
            if job.crops:
                job.results = generate_parsed_faces(self.runner, job.crops, job.state.options)
        return frame_job

    def _paste_face(self, canvas: Image.Image, job: _FaceJob) -> None:
        state = job.state
        state.appearance = state.appearance or Appearance(job.results[0])
        if job.weights is not None:
            state.appearance.merge_face(job.results[-1], job.weights)
        if state.layer is None or job.weights is not None:
            face = state.appearance.face
            layer = compose_face_layer(face, job.landmarks, canvas.size, job.neighbor_landmarks, self.options)
            state.layer = OversampledLayer(layer)
        state.layer.paste_into(canvas, estimate_similarity_transform(job.landmarks), job.exposure, job.opacity)
