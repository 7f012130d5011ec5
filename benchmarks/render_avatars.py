"""Writes a pack of vector drawings of faces, and of shapes that resemble them, for `--preset verifier`.

python benchmarks/render_avatars.py [--emoji ICONS_JSON...] -o avatars.pack

docs/detection.md describes the sources and the labels. Requires OpenCV and transformers.
"""

import argparse
import io
import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
import resvg_py
import torch
from dicebear import Avatar, Style
from mine_candidates import encode_crop
from PIL import Image, ImageDraw
from tqdm import tqdm

from fdnn import FDNN
from fdnn.data.faces import FaceBatch
from fdnn.data.loading import Row
from fdnn.data.packs import write_pack
from fdnn.face.geometry import TEMPLATE, FaceGeometry
from fdnn.io.images import to_float_tensor, to_pil_images
from fdnn.styles.rng import Rng
from fdnn.training.cartoons import make_cartoon
from fdnn.training.scenes import exaggerate_geometry

AVATAR_STYLES = (
    *("adventurer", "avataaars", "big-ears", "big-smile", "croodles", "cutouts", "dylan"),
    *("lorelei", "micah", "miniavs", "notionists", "open-peeps", "personas", "toon-head"),
)
AVATAR_COUNT, EMOJI_COUNT = 250, 2  # per style, and per emoji
CARTOON_COUNT, DISC_COUNT = 4000, 1500
IMAGE_SIZE = 224
LABEL_SAMPLE_COUNT = 30
MAX_LANDMARK_SPREAD = 0.1  # the median distance from the label, relative to the box
OUTLINE_PROBABILITY, EXAGGERATION_PROBABILITY = 0.4, 0.75
SVG_NAMESPACES = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'

type Face = FaceGeometry[np.ndarray]


def sample_color() -> str:
    return f"#{random.randbytes(3).hex()}"


def sample_background_color() -> str:
    return "white" if random.random() < 0.6 else sample_color()


def sample_skin_color() -> str:
    light, dark = np.array([255, 228, 200]), np.array([85, 50, 30])
    color = light + random.random() ** 1.5 * (dark - light) - [random.uniform(0, 20) for _ in range(3)]
    return "#" + bytes(color.astype(np.uint8)).hex()


def generate_avatars(style_name: str) -> list[str]:
    """Returns SVG documents, which have the face in one position."""
    definition = json.loads(files("dicebear_styles").joinpath(f"{style_name}.json").read_text())
    style, has_skin = Style(definition), "skin" in definition["colors"]
    return [
        Avatar(style, {"seed": str(seed)} | ({"skinColor": [sample_skin_color()]} if has_skin else {})).to_string()
        for seed in range(AVATAR_COUNT)
    ]


def read_emoji(path: Path) -> list[list[str]]:
    """Returns the SVG documents of each emoji that has skin tones, from an icon set in Iconify's JSON format."""
    icon_set, groups = json.loads(path.read_text()), defaultdict(list)
    for name, icon in icon_set["icons"].items():
        width, height = (icon.get(key, icon_set.get(key, 16)) for key in ("width", "height"))
        if not re.search(r"\b(couple|kiss|holding|men|women|people)\b", name):  # these have two faces
            groups[re.sub(r"(-medium|-light|-dark|-skin-tone)+$", "", name)].append(
                f'<svg {SVG_NAMESPACES} viewBox="0 0 {width} {height}">{icon["body"]}</svg>'
            )
    return [documents for documents in groups.values() if len(documents) == 6]


def render_svg(document: str, background: str = "white", outline_width: float = 0) -> Image.Image:
    """`outline_width` is in percent of the drawing's size."""
    encoded = resvg_py.svg_to_bytes(
        document,
        background=background,
        skip_system_fonts=True,
        width=IMAGE_SIZE,
        height=IMAGE_SIZE,
        style_sheet=f"path, circle, ellipse {{ stroke: black; stroke-width: {outline_width}% }}" * bool(outline_width),
    )
    return Image.open(io.BytesIO(encoded)).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE))


def estimate_shared_face(model: FDNN, documents: list[str]) -> Face | None:
    """Returns the median detection, which also labels the drawings without one, or None if the detections disagree."""
    samples = documents[:LABEL_SAMPLE_COUNT]
    detections = [face for document in samples for face in model.detect_faces(render_svg(document))[:1]]
    if len(detections) < len(samples) / 3:
        return None
    landmarks = np.array([detection.landmarks for detection in detections])
    face = FaceGeometry.from_landmarks(np.median(landmarks, 0), np.median([item.box for item in detections], 0))
    spread = np.median(np.linalg.norm(landmarks - face.landmarks, axis=2)) / face.box_size.mean()
    return face if spread <= MAX_LANDMARK_SPREAD else None


def render_variation(document: str, face: Face, rng: Rng) -> tuple[Image.Image, Face]:
    """Renders on a random background, and often with outlines and distorted proportions, as clip art has."""
    outline_width = random.uniform(0.3, 1.2) * (random.random() < OUTLINE_PROBABILITY)
    image = render_svg(document, sample_background_color(), outline_width)
    if random.random() > EXAGGERATION_PROBABILITY:
        return image, face
    pixels, geometry = to_float_tensor([image]), FaceGeometry.from_array(torch.from_numpy(face.to_array()).float())
    warped = exaggerate_geometry(FaceBatch(pixels, pixels, torch.ones_like(pixels[:, :1]), geometry[None]), rng)
    return to_pil_images(warped.photo)[0], FaceGeometry.from_array(warped.geometry.to_array()[0].double().numpy())


def generate_drawings(emoji_paths: list[Path], rng: Rng) -> Iterator[tuple[Image.Image, Face]]:
    model = FDNN.from_pretrained(variant="fast")
    groups = [(generate_avatars(name), AVATAR_COUNT) for name in AVATAR_STYLES]
    groups += [(documents, EMOJI_COUNT) for path in emoji_paths for documents in read_emoji(path)]
    for documents, count in tqdm(groups):
        if (face := estimate_shared_face(model, documents)) is not None:
            yield from (render_variation(document, face, rng) for document in random.sample(documents, count))


def draw_spotted_disc() -> tuple[Image.Image, Face]:
    """Returns a ball, button or plate with equal spots, two of which are where the eyes would be."""
    uniform, center = random.uniform, np.full(2, IMAGE_SIZE / 2)
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), sample_background_color())
    draw, radius = ImageDraw.Draw(image), uniform(35, 70)
    disc_color, spot_color = (random.choice(("black", "white", sample_color(), sample_color())) for _ in range(2))
    for ring_radius in sorted(radius * np.append(1, [uniform(0.7, 1.4) for _ in range(random.randint(0, 2))]))[::-1]:
        draw.circle(center.tolist(), ring_radius, disc_color, "black", random.randint(0, 4))
    eye_distance, spot_radius = radius * uniform(0.35, 0.9), radius * uniform(0.05, 0.2)
    landmarks = (TEMPLATE - TEMPLATE[2]) * eye_distance / (TEMPLATE[1, 0] - TEMPLATE[0, 0]) + center
    landmarks += [uniform(-0.2, 0.2) * radius for _ in range(2)]
    spots = [center + [uniform(-0.65, 0.65) * radius for _ in range(2)] for _ in range(random.randint(1, 4))]
    for spot in (*landmarks[:2], *spots):
        draw.circle(spot.tolist(), spot_radius, spot_color, "black")
    box_size = radius * np.array([uniform(1.2, 1.9), uniform(1.5, 2.1)])
    return image, FaceGeometry(landmarks, (center + landmarks[2]) / 2, box_size)


def make_row(image: Image.Image, face: Face, is_face: bool) -> Row:
    return {"image": encode_crop(image, face), "probability": 0.98 if is_face else 0.02, "weight": 1.0}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emoji", type=Path, nargs="+", default=[])
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    random.seed(0)
    rng = Rng(0)
    rows = [make_row(image, face, True) for image, face in generate_drawings(args.emoji, rng)]
    cartoons = (make_cartoon(rng) for _ in range(CARTOON_COUNT))
    rows += [make_row(cartoon.load_image(), cartoon.geometry[0], True) for cartoon in cartoons]
    rows += [make_row(*draw_spotted_disc(), False) for _ in range(DISC_COUNT)]
    write_pack({"train": rows}, args.output)
    print(f"{args.output}: {len(rows) - DISC_COUNT} faces and {DISC_COUNT} false faces")


if __name__ == "__main__":
    main()
