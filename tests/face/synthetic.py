"""A synthetic head of flat colors, with exact labels. Positions are fractions of the crop's side."""

import numpy as np
from PIL import Image, ImageDraw

from fdnn.face.alignment import TEMPLATE
from fdnn.face.compositing import make_face_layer, paste_faces
from fdnn.models.face_parser import FaceClass

FACE_BOX, EAR_BOX, NECK_BOX = (0.25, 0.22, 0.75, 0.86), (0.14, 0.44, 0.3, 0.62), (0.32, 0.7, 0.68, 1)
CHEEK, EAR, HAIR, NECK = (0.5, 0.6), (0.2, 0.53), (0.5, 0.17), (0.5, 0.89)
BACKGROUND, CLOTHES = (0.92, 0.3), (0.15, 0.93)
RESTORED_COLORS = {
    FaceClass.BACKGROUND: (120, 120, 120),
    FaceClass.SKIN: (200, 150, 125),
    FaceClass.NECK: (200, 150, 125),
    FaceClass.HAIR: (70, 45, 30),
    FaceClass.CLOTHES: (30, 30, 30),
}
# Its skin is green, with the luma of the restored skin.
PAINTED_COLORS = RESTORED_COLORS | {
    FaceClass.BACKGROUND: (30, 50, 150),
    FaceClass.SKIN: (120, 190, 130),
    FaceClass.NECK: (120, 190, 130),
    FaceClass.CLOTHES: (150, 20, 30),
}


def make_labels(*extra_boxes, hair_class=FaceClass.HAIR, neck_class=FaceClass.NECK):
    """Returns 128 x 128 labels. Each of `extra_boxes` is a class and a box that is drawn on top."""
    labels = Image.new("L", (128, 128))
    draw = ImageDraw.Draw(labels)
    for draw_shape, face_class, box in [
        (draw.rectangle, FaceClass.CLOTHES, (0, 0.85, 1, 1)),
        (draw.ellipse, hair_class, (0.2, 0.07, 0.8, 0.6)),
        (draw.rectangle, neck_class, NECK_BOX),
        (draw.ellipse, FaceClass.SKIN, FACE_BOX),
        (draw.ellipse, FaceClass.SKIN, EAR_BOX),
        *((draw.rectangle, *extra_box) for extra_box in extra_boxes),
    ]:
        draw_shape([128 * value for value in box], int(face_class))
    return np.asarray(labels)


def make_logits(labels):
    return 12 * (labels == np.arange(len(FaceClass))[:, None, None]).astype(np.float32)


def render_labels(labels, colors, size=128):
    palette = np.uint8([colors.get(face_class, (250, 250, 250)) for face_class in FaceClass])
    return Image.fromarray(palette[labels]).resize((size, size), Image.Resampling.NEAREST)


def composite_crop(crop, restored, crop_labels=None, restored_labels=None, **options):
    """Pastes `restored` over `crop` in the middle of a larger image, and returns that region and the layer."""
    size = crop.width
    crop_labels = make_labels() if crop_labels is None else crop_labels
    logits = map(make_logits, (crop_labels, crop_labels if restored_labels is None else restored_labels))
    canvas = crop.crop((-size, -size, 2 * size, 2 * size))
    layer = make_face_layer(size * (TEMPLATE + 1), canvas.size, crop, restored, *logits, **options)
    paste_faces(canvas, [layer])
    return canvas.crop((size, size, 2 * size, 2 * size)), layer


def get_value(image, point):
    """Returns the pixel of an image or a 2D array at a point of the unit square."""
    values = np.asarray(image, float)
    return values[int(point[1] * values.shape[0]), int(point[0] * values.shape[1])]
