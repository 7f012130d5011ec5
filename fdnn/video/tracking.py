"""Face tracking: detection in a few frames, and registration in all of them. See `registration` for poses."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from PIL import Image, ImageStat

from ..face.alignment import (
    TEMPLATE,
    TEMPLATE_BOX,
    estimate_similarity_transform,
    get_scale,
    invert_affine,
    transform_points,
    warp_face,
)
from ..face.context import crop_context
from ..face.detection import Detection
from ..io.images import composite_on_white
from ..parallel import map_parallel, prefetch_items
from ..restoration import ContextFunction
from .frames import Frame
from .registration import FaceTemplate
from .tracks import CONFIRMATION_COUNT, Observation, Track, TrackRecord

DETECTION_INTERVAL_SECONDS = 0.3
TRACK_TIMEOUT_SECONDS = 0.7  # since the face was last confirmed
HISTORY_LENGTH = 32  # frames through which a new face is followed backward
MIN_CORRELATION = 0.6  # below it, registration has lost the face
RIGID_CORRELATION = 0.9  # from it, the face still looks like its template
# The next two are mean landmark distances, as fractions of the crop's side.
MAX_MATCH_DISTANCE = 0.4
MAX_TEMPLATE_DRIFT = 0.06
# In levels: how far the difference between two thumbnails exceeds twice that of the recent frames.
CUT_THRESHOLD = 12  # a scene change
RESTYLE_THRESHOLD = 4  # enough for the same picture in another style
MAX_RECENT_DIFFERENCE, RECENT_DIFFERENCE_DECAY = 16, 0.85  # it decays slowly, since cartoons repeat frames
THUMBNAIL_SIZE = (24, 24)


@dataclass(eq=False)
class _FrameState:
    index: int
    interval: tuple[float, float]
    luma: Image.Image
    abruptness: float  # see CUT_THRESHOLD
    needs_detection: bool
    detections: list[Detection] | None = None
    confirmed_landmarks: list[np.ndarray] = field(default_factory=list)

    @property
    def is_cut(self) -> bool:
        return self.abruptness > CUT_THRESHOLD


class _FollowedFace:
    """A track in progress. Its recorded poses are continuous, even where the template moves to a new detection."""

    def __init__(self, state: _FrameState, landmarks: np.ndarray, crop: Image.Image) -> None:
        self.record = TrackRecord(crop)
        self.correlation, self.confirmed_time = 1.0, state.interval[0]
        self.last_frame_index = state.index  # where the track ends, unless the face is confirmed again
        self._pose = _estimate_pose(landmarks)  # of the template
        self._offset = np.eye(3)  # the recorded pose is `_pose @ _offset`
        self._velocity = np.eye(3)  # a translation for each frame
        self._template_index, self._max_weight, self._is_missing = 0, 0.0, False
        self._replace_template(state)

    @property
    def landmarks(self) -> np.ndarray:
        return transform_points(self._pose[:2], TEMPLATE)

    @property
    def is_lost(self) -> bool:
        return self.correlation < MIN_CORRELATION

    def needs_detection(self, state: _FrameState) -> bool:
        """A lost face needs it, and so does a new one, so that even a short appearance can be confirmed."""
        return self.is_lost or state.index < self.record.observations[0].frame_index + CONFIRMATION_COUNT

    def follow_backward(self, state: _FrameState, history: Iterable[_FrameState]) -> None:
        """Extends a new track over the frames before `state`, latest first, in which the detector did not find it."""
        pose = self._pose
        for earlier in history:
            if state.is_cut:
                break
            pose, correlation = self._template.estimate_pose(earlier.luma, pose)
            distances = (_compute_distance(pose, landmarks) for landmarks in earlier.confirmed_landmarks)
            if correlation < MIN_CORRELATION or min(distances, default=math.inf) < MAX_MATCH_DISTANCE:
                break
            self.record.poses[earlier.index], self.record.intervals[earlier.index] = pose, earlier.interval
            self.record.attempt_count += earlier.detections is not None and correlation >= RIGID_CORRELATION
            state = earlier
        self.record.starts_with_scene = state.is_cut

    def follow_forward(self, state: _FrameState) -> None:
        pose, self.correlation = self._template.estimate_pose(state.luma, self._velocity @ self._pose)
        if self.is_lost:
            self._velocity = np.eye(3)
        else:
            self._velocity[:2, 2], self._pose = (pose - self._pose)[:2] @ (0.5, 0.5, 1), pose

    def compute_distance(self, landmarks: np.ndarray) -> float:
        return _compute_distance(self._pose, landmarks)

    def add_detection(self, state: _FrameState, detection: Detection, crop: Image.Image, is_photo: bool) -> None:
        detected_pose = _estimate_pose(detection.landmarks)
        if self.is_lost or self.compute_distance(transform_points(detected_pose[:2], TEMPLATE)) > MAX_TEMPLATE_DRIFT:
            if not self.is_lost:
                self._offset = np.linalg.inv(detected_pose) @ self._pose @ self._offset
            self._pose, self.correlation = detected_pose, 1.0
            self._replace_template(state)
        elif self.correlation < RIGID_CORRELATION:
            self._replace_template(state)
        face = crop.convert("L").crop(tuple((crop.width * TEMPLATE_BOX[::2]).ravel().tolist()))
        resolution = min(1, get_scale(detected_pose[:2]) / crop.width)
        weight = detection.score * resolution * (ImageStat.Stat(face).stddev[0] + 1) ** 2
        if weight > self._max_weight:
            self._max_weight, self.record.key_crop = weight, crop
        shape = transform_points(invert_affine((self._pose @ self._offset)[:2]), detection.landmarks)
        observation = Observation(state.index, self._template_index, shape, detection.score, is_photo, weight)
        self.record.observations.append(observation)
        self.correlation = max(self.correlation, RIGID_CORRELATION)

    def record_frame(self, state: _FrameState) -> None:
        """A face is confirmed by a detection, and for as long as it looks as it did then."""
        self.record.intervals[state.index] = state.interval
        self.record.attempt_count += state.detections is not None and not self.is_lost
        if self.is_lost:
            self._is_missing = True
            return
        self.record.poses[state.index] = self._pose @ self._offset
        if self.correlation < RIGID_CORRELATION:
            self._replace_template(state)
        if self.record.observations[-1].template_index == self._template_index:
            self.confirmed_time, self._is_missing = state.interval[0], False
            state.confirmed_landmarks.append(self.landmarks)
        elif state.detections is not None:
            self._is_missing = True
        if not self._is_missing:
            self.last_frame_index = state.index

    def _replace_template(self, state: _FrameState) -> None:
        self._template = FaceTemplate(state.luma, self._pose)
        self._template_index += 1


class FaceTracker:
    """Finds the tracks of one video. `classify_photo` takes an aligned crop of `crop_size`, and its context."""

    def __init__(
        self,
        detect_faces: Callable[[Image.Image], list[Detection]],
        classify_photo: Callable[[Image.Image, ContextFunction], bool],
        crop_size: int,
    ) -> None:
        self._detect_faces, self._classify_photo, self._crop_size = detect_faces, classify_photo, crop_size
        self._faces: list[_FollowedFace] = []
        self._tracks: list[Track] = []
        self._history = deque[_FrameState](maxlen=HISTORY_LENGTH)  # latest first

    def find_tracks(self, frames: Generator[Frame], worker_count: int = 1) -> list[Track]:
        """Reads all of `frames`, and returns the confirmed tracks."""

        def detect_if_needed(item: tuple[_FrameState, Image.Image]) -> tuple[_FrameState, Image.Image]:
            state, image = item
            state.detections = self._detect_faces(image) if state.needs_detection else None
            return item

        with (
            closing(prefetch_items(_analyze_frames(frames))) as items,
            closing(map_parallel(detect_if_needed, items, worker_count, queue_length=12)) as detected_items,
        ):
            for state, image in detected_items:
                self._update_faces(state, image)
                self._history.appendleft(state)
        for face in list(self._faces):
            self._finish_track(face, is_scene_end=True)
        return self._tracks

    def _update_faces(self, state: _FrameState, image: Image.Image) -> None:
        for face in self._faces:
            face.follow_forward(state)
        if state.detections is None and any(face.needs_detection(state) for face in self._faces):
            state.detections = self._detect_faces(image)
        if state.is_cut:  # a face that looks the same continues, since a flash or an abrupt pan also counts as a cut
            for face in [face for face in self._faces if face.correlation < RIGID_CORRELATION]:
                self._finish_track(face, is_scene_end=True)
        matches, is_abrupt = self._match_detections(state.detections or []), state.abruptness > RESTYLE_THRESHOLD
        for detection in state.detections or []:
            crop = warp_face(image, matrix := estimate_similarity_transform(detection.landmarks), self._crop_size)
            is_photo, match = self._classify_photo(crop, partial(crop_context, image, matrix)), matches.get(detection)
            is_restyled = match and is_abrupt and is_photo != match.record.is_photo
            if match and is_restyled:
                self._finish_track(match, is_scene_end=True)
            if match is None or is_restyled:
                self._faces.append(match := _FollowedFace(state, detection.landmarks, crop))
                match.follow_backward(state, self._history)
                match.record.starts_with_scene |= bool(is_restyled)
            match.add_detection(state, detection, crop, is_photo)
        for face in list(self._faces):
            face.record_frame(state)
            if state.interval[0] - face.confirmed_time > TRACK_TIMEOUT_SECONDS:
                self._finish_track(face, is_scene_end=False)

    def _match_detections(self, detections: list[Detection]) -> dict[Detection, _FollowedFace]:
        """Matches one to one, nearest pairs first."""
        pairs = [(face.compute_distance(item.landmarks), item, face) for item in detections for face in self._faces]
        matches: dict[Detection, _FollowedFace] = {}
        for distance, detection, face in sorted(pairs, key=lambda pair: pair[0]):
            if distance < MAX_MATCH_DISTANCE and detection not in matches and face not in matches.values():
                matches[detection] = face
        return matches

    def _finish_track(self, face: _FollowedFace, is_scene_end: bool) -> None:
        self._faces.remove(face)
        reaches_scene_end = is_scene_end and face.last_frame_index == self._history[0].index
        if track := face.record.build_track(face.last_frame_index, reaches_scene_end):
            self._tracks.append(track)


def _analyze_frames(frames: Generator[Frame]) -> Generator[tuple[_FrameState, Image.Image]]:
    """Finds scene changes and schedules detection. Yields each frame's state and its opaque image."""
    previous_thumbnail, recent_difference, detection_time = None, 0.0, -math.inf
    with closing(frames):
        for index, frame in enumerate(frames):
            image, time = composite_on_white(frame.image), float(frame.time)
            thumbnail = np.asarray(image.resize(THUMBNAIL_SIZE, Image.Resampling.BOX, reducing_gap=2.0), float).ravel()
            difference = 0.0 if previous_thumbnail is None else _compare_thumbnails(thumbnail, previous_thumbnail)
            abruptness = difference - 2 * min(recent_difference, MAX_RECENT_DIFFERENCE) if index else math.inf
            previous_thumbnail, recent_difference = (
                thumbnail,
                max(difference, RECENT_DIFFERENCE_DECAY * recent_difference),
            )
            if needs_detection := abruptness > RESTYLE_THRESHOLD or time - detection_time >= DETECTION_INTERVAL_SECONDS:
                detection_time = time
            interval = time, float(frame.time + frame.duration)
            yield _FrameState(index, interval, image.convert("L"), abruptness, needs_detection), image


def _compare_thumbnails(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the RMS difference that a change of brightness and contrast, as in a fade, does not explain."""
    covariance = np.cov(first, second)
    squared_correlation = max(0, covariance[0, 1]) ** 2 / (covariance[0, 0] * covariance[1, 1] + 1e-9)
    return math.sqrt(max(0, 1 - squared_correlation) * covariance.max())


def _estimate_pose(landmarks: np.ndarray) -> np.ndarray:
    return np.vstack([estimate_similarity_transform(landmarks), (0, 0, 1)])


def _compute_distance(pose: np.ndarray, landmarks: np.ndarray) -> float:
    distances = np.linalg.norm(transform_points(pose[:2], TEMPLATE) - landmarks, axis=1)
    return float(distances.mean() / get_scale(pose[:2]))
