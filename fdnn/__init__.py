"""Face destylization: from a painted, sketched or filtered portrait back to a photograph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import FDNNError, NoFaceError
from .version import __version__

if TYPE_CHECKING:
    from .face.detection import Detection
    from .io.images import load_pages
    from .pipeline import FDNN
    from .restoration import DestylizationResult, RestoredFace

__all__ = [
    "FDNN",
    "DestylizationResult",
    "Detection",
    "FDNNError",
    "NoFaceError",
    "RestoredFace",
    "__version__",
    "load_pages",
]

# These modules import PyTorch, so they load on first use. The command line parses its arguments before that.
_MODULES_BY_NAME = {
    "Detection": ".face.detection",
    "load_pages": ".io.images",
    "FDNN": ".pipeline",
    "DestylizationResult": ".restoration",
    "RestoredFace": ".restoration",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES_BY_NAME[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
