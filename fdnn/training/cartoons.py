"""Random flat-color cartoon faces with exact landmarks. No style of a photo has dots for eyes or a line for a mouth."""

import math

import numpy as np
from PIL import Image, ImageChops, ImageDraw

from ..data.art import Artwork
from ..face.geometry import FaceGeometry
from ..styles.rng import Rng

CANVAS_SIZE, HEAD_RADIUS = 288, 52
WHITE = (255, 255, 255)
MIN_PROFILE_YAW = 0.62  # the far eye is hidden, and the nose crosses the outline

type Color = tuple[int, ...]


def _convert_to_pixels(points: np.ndarray) -> np.ndarray:
    return points * HEAD_RADIUS + CANVAS_SIZE / 2


class _Canvas:
    """Draws irregular outlined ellipses and arcs. The origin is the head's center, and the unit its half width."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random, self.is_line_art = random, random.random() < 0.25
        self.image = Image.new("RGB", (CANVAS_SIZE, CANVAS_SIZE), WHITE if random.random() < 0.7 else self.pick_color())
        self.draw, self.irregularity = ImageDraw.Draw(self.image), random.uniform(0, 0.07)
        self.line_color: Color = tuple(random.integers(0, 70, 3).tolist())
        self.line_width = int(random.integers(1, 6))
        self.has_outlines = self.is_line_art or random.random() < 0.7
        self.width_variation = max(0, random.uniform(-1.5, 1.5))  # above 1, a stroke has gaps

    def pick_color(self) -> Color:
        if self.is_line_art:
            return WHITE if self.random.random() < 0.6 else (0, 0, 0)
        return tuple(self.random.integers(0, 256, 3).tolist())

    def _make_path(
        self, center: np.ndarray, radii: tuple[float, float], angles: np.ndarray, spikes: float, exponent: float = 2
    ) -> list:
        wave = np.sin(np.outer(angles, (2, 3, 5)) + self.random.uniform(0, math.tau, 3)) @ (0.8, 0.6, 0.3)
        gain = 1 + self.irregularity * wave + spikes * self.random.uniform(-1, 1, len(angles))
        directions = np.stack([np.cos(angles), np.sin(angles)], 1)
        gain /= np.linalg.norm(directions, exponent, axis=1)
        points = center + directions * radii * gain[:, None]
        return list(_convert_to_pixels(points).ravel())

    def _draw_stroke(self, path: list) -> None:
        """Joins the points of `path` with a width that swells and tapers, as a brush's does."""
        phases = self.random.uniform(0.3, 1) * np.arange(len(path) // 2 - 1) + self.random.uniform(0, math.tau)
        for index, gain in enumerate(1 + self.width_variation * np.sin(phases)):
            if gain > 0.1:
                self.draw.line(path[2 * index : 2 * index + 4], self.line_color, math.ceil(gain * self.line_width))

    def draw_polyline(self, points: np.ndarray, fill: Color | None = None) -> None:
        path = list(_convert_to_pixels(points).ravel())
        if fill is not None:
            self.draw.polygon(path, fill)
        if self.has_outlines or fill is None:
            self.draw.line(path, self.line_color, self.line_width, "curve")

    def draw_ellipse(
        self, center: np.ndarray, radii: tuple[float, float], fill: Color | None, spikes: float = 0, exponent: float = 2
    ) -> None:
        """An `exponent` above 2 gives a rounded rectangle."""
        path = self._make_path(center, radii, np.linspace(0, math.tau, 28, endpoint=False), spikes, exponent)
        if fill is not None:
            self.draw.polygon(path, fill)
        if self.has_outlines or fill is None:
            self._draw_stroke(path + path[:2])

    def draw_arc(self, center: np.ndarray, half_width: float, depth: float, fill: Color | None = None) -> None:
        """The ends are level with `center`. A positive `depth` curves downward, as a smile does."""
        path = self._make_path(center, (half_width, depth), np.linspace(0, math.pi, 12), 0)
        if fill is not None:
            self.draw.polygon(path, fill)
        self.draw.line(path + path[:2] * (fill is not None), self.line_color, self.line_width + 1)


def _draw_eyes(canvas: _Canvas, eyes: np.ndarray, max_radius: float) -> None:
    uniform, color = canvas.random.uniform, canvas.line_color
    style, has_brows, has_glasses = uniform(), uniform() < 0.55, uniform() < 0.2
    radius = uniform(0.3, 1.1) * max_radius
    height, pupil, gaze = radius * uniform(0.4, 1.8), uniform(0.15, 0.8), uniform(-0.4, 0.4, 2) * radius
    dot_radii, lens_exponent = uniform(0.02, 0.04) + uniform(0.1, 0.6, 2) * (radius, height), uniform(2, 5)
    lens_color = (color, canvas.pick_color(), None, None, None)[canvas.random.integers(5)]
    iris, depth = color if uniform() < 0.6 else canvas.pick_color(), uniform(-0.14, 0.1)
    for eye in eyes:
        if style < 0.33:
            canvas.draw_ellipse(eye, (dot_radii[0], dot_radii[1]), color)
        elif style < 0.43:
            canvas.draw_arc(eye, radius, depth)
        else:
            canvas.draw_ellipse(eye, (radius, height), WHITE)
            canvas.draw_ellipse(eye + gaze, (pupil * min(radius, height), pupil * height), iris)
            canvas.draw_ellipse(eye + gaze, (0.4 * pupil * radius, 0.4 * pupil * radius), color)
        if has_brows:
            canvas.draw_arc(eye - (0, height + uniform(0.05, 0.12)), radius * uniform(0.9, 1.3), uniform(-0.12, 0.02))
        if has_glasses:
            canvas.draw_ellipse(eye, (radius + 0.1, height + 0.08), lens_color, exponent=lens_exponent)


def _draw_mouth(canvas: _Canvas, center: np.ndarray, radius: float) -> None:
    uniform = canvas.random.uniform
    if (style := uniform()) < 0.45:
        canvas.draw_arc(center, radius, uniform(-0.14, 0.26))
    elif style < 0.75:
        canvas.draw_arc(center, radius, uniform(0.1, 0.45), WHITE if uniform() < 0.5 else (130, 20, 30))
    elif style < 0.95:
        canvas.draw_ellipse(center, (radius, uniform(0.05, 0.22)), (int(uniform(20, 240)), 40, 50))


def _draw_nose(canvas: _Canvas, tip: np.ndarray, eye_y: float, yaw: float, skin: Color) -> None:
    uniform, direction = canvas.random.uniform, math.copysign(1, yaw)
    if (style := uniform()) < (0.65 if abs(yaw) > MIN_PROFILE_YAW else 0.3):  # from the bridge, around the tip
        length = uniform(0.1, 0.25) + 0.25 * abs(yaw)
        offsets = np.array([(-length, eye_y - tip[1]), (0.05, -0.06), (0.06, 0.04), (-length, uniform(0.05, 0.15))])
        canvas.draw_polyline(tip + offsets * (direction, 1), skin if abs(yaw) > 0.4 else None)
    elif style < 0.55:
        canvas.draw_arc(tip, uniform(0.04, 0.2), uniform(-0.1, 0.16))
    elif style < 0.88 or abs(yaw) > MIN_PROFILE_YAW:
        radii = uniform(0.05, 0.3 + 0.4 * abs(yaw)), uniform(0.05, 0.27)
        canvas.draw_ellipse(np.add(tip, (yaw * radii[0] / 2, 0)), radii, tuple(int(0.9 * x) for x in skin))


def _add_shading(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Multiplies by a smooth random gain, as gradient fills do."""
    gain = Image.fromarray(random.integers(130, 256, (6, 6), np.uint8)).resize(image.size, Image.Resampling.BICUBIC)
    return ImageChops.multiply(image, gain.convert("RGB"))


def make_cartoon(rng: Rng) -> Artwork:
    """Returns a drawing of one upright face among other shapes."""
    canvas = _Canvas(np.random.default_rng(rng.integers(2**31, 1)))
    uniform = canvas.random.uniform
    tone = uniform(0, 1) ** 2
    skin = tuple(int(light - tone * drop + uniform(-12, 0)) for light, drop in ((255, 130), (228, 150), (195, 150)))
    skin = WHITE if canvas.is_line_art else skin if uniform() < 0.75 else canvas.pick_color()
    hair, spikes = canvas.pick_color(), max(0, uniform(-0.15, 0.2))
    aspect, yaw = uniform(0.8, 1.6), uniform(-0.85, 0.85) * (uniform() < 0.75)
    is_profile = abs(yaw) > MIN_PROFILE_YAW
    eye_y, mouth_y = aspect * uniform(-0.5, 0.15), aspect * uniform(0.33, 0.72)
    eye_offset = uniform(0.18, 0.52) * (1 - 0.7 * abs(yaw))
    eyes = np.add([(-eye_offset, 0), (eye_offset, 0)], (0.9 * yaw, eye_y))
    nose, mouth = np.array([1.4 * yaw, eye_y + uniform(0.4, 0.65) * (mouth_y - eye_y)]), np.array([0.8 * yaw, mouth_y])
    mouth_radius = uniform(0.15, 0.7) * (1 - 0.7 * abs(yaw))

    for _ in range(int(uniform(0, 14))):  # so that flat shapes alone do not indicate a face
        center, radii = uniform(-2.8, 2.8, 2), np.exp(uniform(-2.5, 0, 2))
        canvas.draw_ellipse(center, (radii[0], radii[1]), canvas.pick_color(), max(0, uniform(-0.3, 0.3)))
        canvas.draw_arc(center + uniform(-0.5, 0.5, 2), uniform(0.1, 0.6), uniform(-0.4, 0.4))
    if uniform() < 0.7:  # neck and body
        canvas.draw_ellipse(np.array([0, aspect]), (uniform(0.2, 0.5), 0.6), skin)
        canvas.draw_ellipse(np.array([0, aspect + uniform(1.2, 1.6)]), (uniform(0.6, 1.8), 1.3), canvas.pick_color())
    if uniform() < 0.7:  # hair behind the head
        hair_radii = uniform(1, 1.4), aspect * uniform(0.8, 1.3)
        canvas.draw_ellipse(np.array([-0.3 * yaw, uniform(-0.5, 0)]), hair_radii, hair, spikes)
    for side in (-1, 1) * int(uniform() < 0.6):  # ears
        canvas.draw_ellipse(np.array([side - 0.2 * yaw, eye_y + 0.2]), (0.2, 0.28), skin)
    canvas.draw_ellipse(np.zeros(2), (1, aspect), skin, exponent=max(2, uniform(-2, 5)))
    if uniform() < 0.25:  # a protruding jaw
        canvas.draw_ellipse(np.array([0.6 * yaw, mouth_y]), (uniform(0.7, 1.15), aspect * uniform(0.4, 0.6)), skin)
    if abs(yaw) > 0.4 and uniform() < 0.7:  # hair on the back of the head, and the near ear
        back = -math.copysign(1, yaw)
        canvas.draw_ellipse(np.array([back * (1.3 - 0.7 * abs(yaw)), -0.2]), (0.5, 0.8 * aspect), hair, spikes)
        canvas.draw_ellipse(np.array([back * (1 - abs(yaw)), eye_y + 0.2]), (0.16, uniform(0.15, 0.3)), skin)
    if uniform() < 0.7:  # a fringe or a hat
        height = uniform(0.3, 0.7)
        center = np.array([uniform(-0.3, 0.3), uniform(-0.8 * aspect, eye_y - 0.2) - height])
        canvas.draw_ellipse(center, (uniform(0.7, 1.4), height), hair, spikes)
        if uniform() < 0.25:  # a brim
            canvas.draw_ellipse(np.add(center, (yaw, 0.8 * height)), (uniform(0.9, 1.6), 0.15), canvas.pick_color())
    if uniform() < 0.15:  # a beard or a mustache
        canvas.draw_ellipse(
            np.add(mouth, (0, uniform(-0.1, 0.2))), (uniform(0.4, 0.8), uniform(0.1, 0.5)), hair, spikes
        )
    _draw_eyes(canvas, eyes[[int(yaw < 0)]] if is_profile else eyes, 0.25 if is_profile else min(0.45, eye_offset))
    _draw_mouth(canvas, mouth, mouth_radius)
    _draw_nose(canvas, nose, eye_y, yaw, skin)

    points = np.array([*eyes, nose, *(mouth + np.outer((-1, 1), (mouth_radius, 0))), (0.36 * yaw, 0.1 * aspect)])
    points = _convert_to_pixels(points)
    geometry = FaceGeometry(points[:5], points[5], HEAD_RADIUS * np.array([1.8, 1.85 * aspect]))
    image = _add_shading(canvas.image, canvas.random) if uniform() < 0.25 else canvas.image
    return Artwork(image.copy, geometry[None], np.ones(1), "portrait")
