"""GFPGAN and CodeFormer with random weights, which take the same time as trained ones."""

from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from spandrel.architectures.GFPGAN import GFPGAN
from torch import Tensor, nn

from fdnn.backends import create_session
from fdnn.export.tracing import trace_function

with patch("torch.jit.script", lambda function: function, create=True):  # current PyTorch has removed it
    from spandrel_extra_arches.architectures.CodeFormer import CodeFormer

RESTORER_CLASSES = {"GFPGAN": GFPGAN, "CodeFormer": CodeFormer}


def prepare_restorer(network: nn.Module) -> dict[str, Callable[[], object]]:
    """Returns functions that restore one 512-pixel face, in eager PyTorch and in a session like fdnn's."""
    image = 2 * torch.rand(1, 3, 512, 512) - 1
    network.eval().requires_grad_(False)

    def restore_face(inputs: dict[str, Tensor]) -> Tensor:
        return network(inputs["image"], return_rgb=False)[0]  # as GFPGAN's own inference calls it

    graph = trace_function(restore_face, {"image": image}, {}, module=network).SerializeToString()
    return {
        "eager PyTorch": partial(restore_face, {"image": image}),
        "ONNX Runtime": partial(create_session(graph, {}).run, None, {"image": image.numpy()}),
    }
