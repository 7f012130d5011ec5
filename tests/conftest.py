import os
import shutil
import tarfile
import tempfile

from tests.fake_hub import TOKEN, FakeHub

# Set before anything imports the Hub's client: no test may reach the real Hub or read a real token.
FAKE_HUB, CACHE_DIRECTORY = FakeHub(), tempfile.TemporaryDirectory()
os.environ |= {
    "HF_ENDPOINT": FAKE_HUB.url,
    "HF_TOKEN": TOKEN,
    "HF_HOME": CACHE_DIRECTORY.name,
    "HF_DATASETS_CACHE": f"{CACHE_DIRECTORY.name}/datasets",
    "HF_HUB_ETAG_TIMEOUT": "10",  # the client's default; a mirror's very large value overflows epoll's timeout
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "GRADIO_TEMP_DIR": f"{CACHE_DIRECTORY.name}/gradio",
    "ORT_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
}

import datasets  # noqa: E402
import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

from fdnn import FDNN  # noqa: E402
from fdnn.io.images import load_image  # noqa: E402
from tests.helpers import PHOTOS, ROOT, V1_FIXTURES  # noqa: E402

datasets.config.USE_PARQUET_EXPORT = False  # it would query a second host
hypothesis.settings.register_profile("fdnn", derandomize=True, deadline=None, database=None, max_examples=30)
hypothesis.settings.load_profile("fdnn")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def hub():
    FAKE_HUB.reset()
    return FAKE_HUB


@pytest.fixture(scope="session")
def model():
    """The bundled pipeline. Tests must not modify it."""
    return FDNN.from_pretrained()


@pytest.fixture(scope="session")
def fast_model(model):
    """The fast variant of `model`, with the same components. Tests must not modify it."""
    return model.to_variant("fast")


@pytest.fixture(scope="session")
def photo():
    return load_image(PHOTOS / "astronaut.jpg")


@pytest.fixture(scope="session")
def portrait():
    """The box (80, 0, 368, 256) of `photo` in the cel style, 288 x 256. Tests must not modify it."""
    return load_image(ROOT / "tests" / "fixtures" / "astronaut-cel.png")


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A paired dataset: two faces in the pencil and oil styles, and also in ink in the test split."""
    from fdnn.cli.main import main

    source_directory, output_directory = tmp_path_factory.mktemp("faces"), tmp_path_factory.mktemp("pairs")
    files = [{"bytes": path.read_bytes(), "path": None} for path in sorted(PHOTOS.glob("*.jpg"))]
    rows = datasets.Dataset.from_dict({"image": files, "group": ["a", "b"]}).cast_column("image", datasets.Image())
    for split in ("train", "test"):
        rows.to_parquet(source_directory / "data" / f"{split}-00000-of-00001.parquet")
    styles = ["--styles", "pencil", "oil", "--test-styles", "ink"]
    assert main(["make-dataset", "--dataset", str(source_directory), "-o", str(output_directory), *styles]) == 0
    return output_directory


@pytest.fixture(scope="session")
def v1_directory(tmp_path_factory):
    """A copy of the version-1 fixtures with their archives extracted. Tests must not modify it."""
    directory = shutil.copytree(V1_FIXTURES, tmp_path_factory.mktemp("fixtures") / "v1")
    for path in V1_FIXTURES.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    return directory
