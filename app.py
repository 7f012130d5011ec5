"""The demo: `python app.py`. FDNN_MODEL selects other weights, as a Hub id or a directory."""

import os
from pathlib import Path

ZERO_GPU = bool(os.environ.get("SPACES_ZERO_GPU"))
if ZERO_GPU:
    import spaces  # before torch, which it patches

from fdnn import FDNN, FDNNError  # noqa: E402
from fdnn.demo import serve_demo  # noqa: E402
from fdnn.hub.space import read_space_model_id  # noqa: E402
from fdnn.models.pretrained import get_default_device  # noqa: E402


def load_models() -> tuple[FDNN, FDNN | None]:
    """Returns the model and, if it is on a GPU, its fast variant on the CPU: Live would exhaust a ZeroGPU quota."""
    model_id = os.environ.get("FDNN_MODEL") or read_space_model_id(Path(__file__).parent)
    model = FDNN.from_pretrained(model_id, device="cuda" if ZERO_GPU else get_default_device())
    return model, None if model.device.type == "cpu" else FDNN.from_pretrained(model_id, variant="fast")


if __name__ == "__main__":
    try:
        model, live_model = load_models()
        serve_demo(model, spaces.GPU(duration=15) if ZERO_GPU else None, live_model)
    except FDNNError as error:
        raise SystemExit(f"error: {error}") from None
