import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from fdnn import FDNN
from fdnn.io.images import EXAMPLES_DIRECTORY
from fdnn.models import Generator, PhotoClassifier, Refiner, Upscaler
from fdnn.models.generator import GeneratorConfig
from fdnn.models.refiner import RefinerConfig
from fdnn.models.upscaler import UpscalerConfig

ROOT = Path(__file__).parent.parent
CLIP_ART = ROOT / "tests" / "fixtures" / "clip-art"
V1_FIXTURES = ROOT / "tests" / "fixtures" / "v1"
PAINTINGS = EXAMPLES_DIRECTORY / "paintings"
PHOTOS = EXAMPLES_DIRECTORY / "photos"
PORTRAITS = EXAMPLES_DIRECTORY / "portraits"
LANDSCAPE = EXAMPLES_DIRECTORY / "art" / "harvest.jpg"
PAINTING = PORTRAITS / "tanguy.jpg"
ASTRONAUT_EYES = np.array([(203, 101), (246, 104)])


def mean_absolute_error(actual, expected):
    """Of two images or arrays, in levels of 255."""
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


def max_absolute_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).max()


def encode_to_bytes(image, image_format="PNG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def make_blank_image(size=(200, 200)):
    return Image.new("RGB", size, (120, 140, 160))


def crop_close_up(model, image):
    """Returns the largest face from the brows to the lower lip, and its landmarks in that crop."""
    landmarks = model.detect_faces(image)[0].landmarks
    radius = 0.8 * np.linalg.norm(landmarks[:2].mean(0) - landmarks[3:].mean(0))
    low, high = landmarks.mean(0) - radius, landmarks.mean(0) + radius
    return image.resize((300, 300), box=(*low, *high)), (landmarks - low) * 300 / (high - low)


def concatenate_horizontally(*images):
    canvas, left = make_blank_image((sum(x.width for x in images), max(x.height for x in images))), 0
    for image in images:
        canvas.paste(image, (left, 0))
        left += image.width
    return canvas


def make_affine_matrix(scale, angle=0.0, translation=(0, 0)):
    cos, sin = scale * np.cos(angle), scale * np.sin(angle)
    return np.array([[cos, -sin, translation[0]], [sin, cos, translation[1]]])


def randomize_zero_weights(network):
    """Heads and conditioning start at zero, which would hide the effect of most inputs."""
    for parameter in network.parameters():
        if parameter.ndim > 1 and not parameter.any():
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return network.eval()


def make_tiny_pipeline(photo_logit=-10.0, **components):
    """Small random networks for every stage, on PyTorch. The classifier returns `photo_logit` for every face."""
    classifier = PhotoClassifier()
    classifier.head.weight.data.zero_()
    classifier.head.bias.data.fill_(photo_logit)
    networks = {
        "generator": Generator(GeneratorConfig(channels=(8, 8, 8), depth=0, conditioning=True)),
        "refiner": Refiner(RefinerConfig(channels=(6, 6, 6, 8), depth=1)),
        "upscaler": Upscaler(UpscalerConfig(channels=4, depth=0)),
    }
    networks = {name: randomize_zero_weights(network) for name, network in networks.items()}
    return FDNN(**{"photo_classifier": classifier, **networks, **components}).eval()


def record_calls(model):
    """Returns a list that receives the `name`, `inputs` and `output` of each PyTorch call of a component."""
    calls = []

    def record_call(network, arguments, output):
        inputs = dict(zip(network.input_names, arguments, strict=True))
        calls.append(SimpleNamespace(name=network.component_name, inputs=inputs, output=output))

    for network in model.get_components().values():
        network.register_forward_hook(record_call)
    return calls
