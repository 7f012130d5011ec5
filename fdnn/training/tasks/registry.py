"""Every task, by the value of --preset."""

from typing import Any

from .base import Task
from .detector import DetectorTask
from .face_parser import FaceParserTask
from .fine_tuning import FineTuningTask
from .generator import GeneratorTask
from .paper import PaperTask
from .photo_classifier import PhotoClassifierTask
from .pix2pix import Pix2PixTask
from .refiner import RefinerTask
from .stylizer import StylizerTask
from .upscaler import UpscalerTask
from .verifier import VerifierTask

_TASK_CLASSES: tuple[type[Task[Any]], ...] = (
    GeneratorTask,
    FineTuningTask,
    RefinerTask,
    UpscalerTask,
    PhotoClassifierTask,
    PaperTask,
    Pix2PixTask,
    DetectorTask,
    VerifierTask,
    StylizerTask,
    FaceParserTask,
)
TASKS = {task_class.config_class.preset: task_class for task_class in _TASK_CLASSES}
