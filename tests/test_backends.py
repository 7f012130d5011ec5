import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from fdnn import FDNN, FDNNError, backends
from fdnn.backends import (
    GRAPHS_DIRECTORY,
    INT8_GRAPHS_DIRECTORY,
    create_backend,
    get_graph_path,
    get_int8_graph_path,
    is_onnxruntime_available,
)
from fdnn.export.graphs import get_graph_networks
from fdnn.io.images import to_float_tensor, to_pil_images
from fdnn.models import Generator
from fdnn.models.generator import GeneratorConfig
from tests.helpers import ROOT, make_tiny_pipeline, max_absolute_error, randomize_zero_weights

STALE_GRAPH_MESSAGE = "A bundled network has changed. Run `python -m fdnn.export` to write its graph."
requires_onnxruntime = pytest.mark.skipif(not is_onnxruntime_available(), reason="onnxruntime is not installed")


@pytest.fixture(scope="module")
def crop(fast_model, portrait):
    return fast_model.destylize(portrait).faces[0].crop


@pytest.fixture
def sessions(monkeypatch):
    """The ONNX Runtime sessions that the test creates."""
    created, create_session = [], backends.create_session

    def record_session(*arguments):
        created.append(create_session(*arguments))
        return created[-1]

    monkeypatch.setattr(backends, "create_session", record_session)
    return created


def compute_psnr(actual, expected):
    return 10 * np.log10(255**2 / np.square(np.asarray(actual, float) - np.asarray(expected)).mean())


def assert_backend_matches_forward(model, crop):
    with torch.no_grad():
        (expected,) = to_pil_images(model(to_float_tensor([crop])))
    assert max_absolute_error(model.restore_crops([crop])[0], expected) <= 1


@pytest.fixture(scope="module")
def graph_networks():
    return get_graph_networks()


def test_each_architecture_has_one_graph(model, graph_networks):
    assert set(map(get_graph_path, model.get_components().values())) <= set(graph_networks)
    assert set(GRAPHS_DIRECTORY.glob("*.onnx")) == set(graph_networks), STALE_GRAPH_MESSAGE


def test_int8_graphs_belong_to_bundled_weights(model):
    paths = set(INT8_GRAPHS_DIRECTORY.iterdir())
    assert get_int8_graph_path(model.generator) in paths, STALE_GRAPH_MESSAGE
    assert paths <= set(map(get_int8_graph_path, model.get_components().values())), STALE_GRAPH_MESSAGE


@requires_onnxruntime
@torch.no_grad()
def test_bundled_graphs_match_networks(graph_networks, crop, sessions, monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "INT8_GRAPHS_DIRECTORY", tmp_path)
    monkeypatch.setattr(backends, "MAX_PIXELS_PER_RUN", 2 * 128 * 128)
    backend = create_backend("onnxruntime", "cpu")
    for network in map(randomize_zero_weights, graph_networks.values()):
        inputs = network.make_example_inputs(3)  # more than one chunk
        if inputs["image"].shape[1:] == (3, 128, 128):
            inputs["image"][0] = to_float_tensor([crop])[0]
        inputs |= {name: inputs[name][:, :, :32] for name, axes in network.dynamic_axes.items() if 2 in axes}
        actual = backend.prepare(network)(*inputs.values())
        torch.testing.assert_close(actual, network(**inputs), rtol=1e-4, atol=1e-3, msg=STALE_GRAPH_MESSAGE)
    assert len(sessions) == len(graph_networks)


@requires_onnxruntime
@pytest.mark.parametrize("variant", ["quality", "fast"])
def test_int8_is_within_36_db_of_float32(model, crop, variant):
    int8_model, float32_model = model.to_variant(variant), model.to_variant(variant)
    float32_model.backend = "torch"
    for options in ({}, {"seed": 9, "skin_color": "#8d5524", "hair_color": "gray", "eye_color": "green"}):
        actual, expected = (x.restore_crops([crop], **options)[0] for x in (int8_model, float32_model))
        assert 36 < compute_psnr(actual, expected) < 60, STALE_GRAPH_MESSAGE  # float32 would exceed 60


@requires_onnxruntime
def test_edited_weights_run_in_float32(crop):
    model = FDNN.from_pretrained(variant="fast")
    model.generator.stem[0].weight.data[0, 0, 0, 0] += 1e-6
    assert_backend_matches_forward(model, crop)


@requires_onnxruntime
def test_int8_output_is_independent_of_batch(fast_model, crop):
    batched, alone = (fast_model.restore_crops(crops, force=True)[-1] for crops in ([crop.rotate(90), crop], [crop]))
    assert np.abs(np.asarray(batched, int) - np.asarray(alone)).max() <= 1  # the float32 layers can round differently


def test_bfloat16_applies_only_to_image_networks_on_backend(crop, monkeypatch):
    model = make_tiny_pipeline()
    model.backend = "torch"
    options = {"face_size": 256, "skin_color": "tan"}
    (expected,) = model.restore_crops([crop], **options)
    monkeypatch.setattr(backends, "has_bfloat16", lambda device: True)
    autocast_names = set()
    for name, network in model.get_components().items():
        network.register_forward_hook(
            lambda *_, name=name: autocast_names.add(name) if torch.is_autocast_enabled("cpu") else None
        )
    model(to_float_tensor([crop]))
    assert not autocast_names
    assert compute_psnr(model.restore_crops([crop], **options)[0], expected) > 36
    assert autocast_names == {"generator", "refiner"}


@requires_onnxruntime
def test_to_variant_shares_sessions(model, crop, sessions):
    model.restore_crops([crop])
    sessions.clear()
    model.to_variant("fast").restore_crops([crop])
    assert sessions == []


def run_optimizer_step(model):
    optimizer = torch.optim.SGD([model.generator.color_head.bias], lr=10)
    model.train()
    assert model.backend == "torch"
    model(torch.rand(2, 3, 128, 128)).mean().backward()
    optimizer.step()
    model.eval()


def edit_under_no_grad(model):
    with torch.no_grad():
        model.generator.color_head.bias.add_(1)


MODIFICATIONS = {
    "optimizer_step": run_optimizer_step,
    "no_grad": edit_under_no_grad,
    "data_in_place": lambda model: model.generator.color_head.bias.data[2:].add_(1),
    "data_assignment": lambda model: setattr(model.generator.color_head.bias, "data", torch.ones(3)),
    "numpy": lambda model: model.generator.color_head.bias.detach().numpy().fill(1),
    "buffer": lambda model: model.generator.stem[1].running_mean.add_(1),
    "load_state_dict": lambda model: model.generator.load_state_dict(Generator(model.generator.config).state_dict()),
    "load_state_dict_assign": lambda model: model.generator.load_state_dict(
        Generator(model.generator.config).state_dict(), assign=True
    ),
    "layer": lambda model: model.generator.stem.__setitem__(2, torch.nn.Tanh().eval()),
    "layer_mode": lambda model: model.generator.up.train(),
    "component": lambda model: setattr(model, "generator", Generator().eval()),
    "classifier": lambda model: model.photo_classifier.head[-1].bias.data.add_(100),
}


@requires_onnxruntime
@pytest.mark.parametrize("name", MODIFICATIONS)
def test_backend_is_never_stale_after_modification(crop, name):
    model = FDNN.from_pretrained(variant="fast", backend="onnxruntime")
    (before,) = model.restore_crops([crop])
    MODIFICATIONS[name](model)
    assert max_absolute_error(model.restore_crops([crop])[0], before) > 5
    assert_backend_matches_forward(model, crop)


@requires_onnxruntime
@pytest.mark.parametrize("make_alias", [lambda x: x.data, lambda x: x.detach().numpy()], ids=["data", "numpy"])
def test_backend_sees_writes_through_earlier_alias(crop, make_alias):
    model = FDNN.from_pretrained(variant="fast", backend="onnxruntime")
    alias = make_alias(model.generator.color_head.bias)
    for _ in range(2):
        (before,) = model.restore_crops([crop])
        alias += 1
        assert max_absolute_error(model.restore_crops([crop])[0], before) > 5
        assert_backend_matches_forward(model, crop)


@requires_onnxruntime
def test_sessions_are_reused_until_weights_change(portrait, sessions, tmp_path):
    model = FDNN.from_pretrained(variant="fast", backend="onnxruntime")
    model.destylize(portrait)
    session_count = len(sessions)
    model(torch.rand(1, 3, 128, 128)).sum().backward()
    model.to("cpu").eval().save_pretrained(tmp_path)
    model.destylize(portrait)
    assert len(sessions) == session_count == len(model.get_components())
    model.detector.head.bias.data -= 100
    assert model.detect_faces(portrait) == []
    assert len(sessions) == session_count + 1


@requires_onnxruntime
def test_backend_reports_torch_while_dtype_is_unsupported(crop):
    model = FDNN.from_pretrained(variant="fast")
    model.restore_crops([crop])
    assert model.to(torch.float64).backend == "torch"
    model.generator.color_head.bias.data += 1
    assert_backend_matches_forward(model, crop)
    assert model.to(torch.float32).backend == "onnxruntime"
    assert_backend_matches_forward(model, crop)


@requires_onnxruntime
@pytest.mark.parametrize(
    "make_copy", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_copy_has_independent_backend(fast_model, crop, make_copy):
    expected = fast_model.restore_crops([crop])
    copied = make_copy(fast_model)
    assert copied.backend == "onnxruntime"
    assert copied.restore_crops([crop]) == expected
    copied.generator.color_head.bias.data += 1
    assert_backend_matches_forward(copied, crop)
    assert fast_model.restore_crops([crop]) == expected


@requires_onnxruntime
def test_backend_is_settable(crop, sessions):
    model = FDNN.from_pretrained(variant="fast", backend="torch")
    (expected,) = model.restore_crops([crop])
    assert (model.backend, sessions) == ("torch", [])
    model.backend = "onnxruntime"
    assert compute_psnr(model.restore_crops([crop])[0], expected) > 36
    assert (model.backend, bool(sessions)) == ("onnxruntime", True)


@requires_onnxruntime
def test_backend_falls_back_for_other_architecture_and_size(model, crop):
    other = FDNN(Generator(GeneratorConfig(image_size=64, channels=(16, 24))), model.photo_classifier).eval()
    other.backend = "onnxruntime"
    assert_backend_matches_forward(other, crop.resize((64, 64)))


@requires_onnxruntime
def test_onnxruntime_backend_rejects_gpu():
    assert create_backend(None, "cuda").name == "torch"
    with pytest.raises(FDNNError, match="not on cuda"):
        create_backend("onnxruntime", "cuda")


@requires_onnxruntime
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_backend_works_in_forked_child():
    program = """
import os, signal, sys, torch
from PIL import Image
from fdnn import FDNN
torch.set_num_threads(2)
model, crops = FDNN.from_pretrained(variant="fast"), [Image.new("RGB", (128, 128))]
model.restore_crops(crops)
if not os.fork():
    signal.alarm(30)
    torch.set_num_threads(1)  # as a DataLoader worker does
    os._exit(len(model.restore_crops(crops)) - 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True).returncode == 0


def test_default_backend_is_torch_without_onnxruntime(monkeypatch, portrait):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    model = FDNN.from_pretrained(variant="fast")
    assert (model.backend, len(model.destylize(portrait).faces)) == ("torch", 1)
    with pytest.raises(FDNNError, match="needs onnxruntime"):
        model.backend = "onnxruntime"


def test_telemetry_is_disabled_before_onnxruntime_is_imported():
    # The import hook exits before the library loads, so a failure of this test sends no telemetry either.
    program = """
import os, sys
from fdnn.backends import create_session
class ExitOnImport:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(print(os.environ.get("ORT_DISABLE_TELEMETRY")))
sys.meta_path.insert(0, ExitOnImport())
create_session(b"", {})
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, cwd=ROOT, capture_output=True)
    assert result.stdout == b"1\n"
