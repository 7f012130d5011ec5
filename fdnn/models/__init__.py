"""Networks: tensors in, tensors out. Importing a `PretrainedModel` subclass here registers its `model_type`."""

from .baselines.paper import PaperGenerator
from .baselines.pix2pix import UNetGenerator
from .detector import FaceDetector
from .face_parser import FaceParser
from .generator import Generator
from .photo_classifier import EfficientNetPhotoClassifier, PhotoClassifier
from .refiner import Refiner
from .stylizer import TransformerNet
from .upscaler import Upscaler
from .verifier import FaceVerifier

__all__ = [
    "EfficientNetPhotoClassifier",
    "FaceDetector",
    "FaceParser",
    "FaceVerifier",
    "Generator",
    "PaperGenerator",
    "PhotoClassifier",
    "Refiner",
    "TransformerNet",
    "UNetGenerator",
    "Upscaler",
]
