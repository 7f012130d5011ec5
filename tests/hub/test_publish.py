"""The real Hub client against a fake server on loopback."""

import io
import json
import shutil

import datasets
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import ExifTags, Image

from fdnn import FDNN, FDNNError
from fdnn.cli import push
from fdnn.data.packs import write_pack
from fdnn.io.images import EXAMPLES_DIRECTORY, load_image, read_metadata
from fdnn.io.metadata import COMPOSITE_SOURCE_TYPE
from fdnn.models.detector import FaceDetector
from fdnn.models.stylizer import TransformerNet
from fdnn.training import cli as training_cli
from tests.fake_hub import TOKEN, Repository
from tests.helpers import PHOTOS, ROOT, concatenate_horizontally, make_blank_image, mean_absolute_error

ROOT_FILES = {"README.md", "LICENSE.md", "config.json", "example.jpg"}


def run_push(*argv):
    push.main(ROOT, list(map(str, argv)))


def test_push_model_uploads_whole_pipeline_privately(hub, model):
    run_push("model", "me/fdnn")
    repository = hub.repositories["model", "me/fdnn"]
    component_files = {
        f"{name}/{file}" for name in model.get_components() for file in ("config.json", "model.safetensors")
    }
    assert repository.private and set(repository.files) == {*ROOT_FILES, *component_files}
    assert "detector/model.safetensors" in component_files
    card = repository.files["README.md"].decode()
    assert all(text in card for text in ("non-commercial", "not evidence", "CelebA", "Cheek ΔE", "### `detector`"))
    assert ModelCard(card).data["license_link"] == "LICENSE.md" and b"CelebA" in repository.files["LICENSE.md"]
    assert "pip install" in card and "(example.jpg)" in card
    example = io.BytesIO(repository.files["example.jpg"])
    assert read_metadata(example).source_type == COMPOSITE_SOURCE_TYPE
    expected = model.destylize(EXAMPLES_DIRECTORY / "paintings" / "goya.jpg", face_size=256, force=True).faces[0]
    assert mean_absolute_error(load_image(example).crop((512, 256, 768, 512)), expected.restored) < 4
    torch.testing.assert_close(FDNN.from_pretrained("me/fdnn").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_push_to_hub_deletes_superseded_weights_and_keeps_other_files(hub, fast_model):
    stale_paths = ["model.safetensors", "upscaler/model.safetensors", "upscaler/config.json"]
    repository = hub.repositories["model", "me/fdnn"] = Repository(True, dict.fromkeys([*stale_paths, "a.txt"], b"1"))
    fast_model.push_to_hub("me/fdnn")
    assert repository.private and {path.split("/")[0] for path in repository.files} == {
        "a.txt",
        *ROOT_FILES,
        *fast_model.get_components(),
    }


def test_push_model_to_public_repository_requires_public_flag(hub, fast_model):
    repository = hub.repositories["model", "me/fdnn"] = Repository(private=True)
    fast_model.push_to_hub("me/fdnn", private=False)
    assert not repository.private
    repository.files.clear()
    with pytest.raises(SystemExit, match="Add --public"):
        run_push("model", "fdnn")
    with pytest.raises(FDNNError, match="private=False"):
        fast_model.push_to_hub("me/fdnn")
    assert not repository.files


def test_push_model_completes_trained_detector_with_bundled_components(hub, model, tmp_path):
    (detector := FaceDetector().eval()).save_pretrained(tmp_path / "detector")  # untrained, so it finds no face
    run_push("model", "me/detector", "--source", tmp_path / "detector")
    expected = {key: value for key, value in model.state_dict().items() if not key.startswith("verifier.")}
    expected |= {f"detector.{key}": value for key, value in detector.state_dict().items()}
    torch.testing.assert_close(FDNN.from_pretrained("me/detector").state_dict(), expected, rtol=0, atol=0)
    files = hub.repositories["model", "me/detector"].files
    assert "example.jpg" not in files and b"example.jpg" not in files["README.md"]
    assert json.loads(files["config.json"])["results"] == {}  # they were measured with another detector
    TransformerNet().save_pretrained(tmp_path / "stylizer")
    with pytest.raises(SystemExit, match="not part of a pipeline"):
        run_push("model", "me/stylizer", "--source", tmp_path / "stylizer")


@pytest.mark.parametrize("layout", ["parquet", "arrow", "pack"])
def test_push_dataset_uploads_own_pairs_without_paths_or_exif(hub, tmp_path, monkeypatch, layout):
    monkeypatch.setattr("fdnn.hub.datasets.SHARD_ROW_COUNT", 1)
    (exif := Image.Exif())[ExifTags.Base.Make] = "private-camera"
    make_blank_image((32, 32)).save(image_path := tmp_path / "private-name.jpg", exif=exif)
    field = {"bytes": image_path.read_bytes() if layout == "pack" else None, "path": str(image_path)}
    rows = [{"photo": field, "sketch": field, "style": style} for style in (None, "ink")]
    dataset = datasets.Dataset.from_list(rows)
    dataset = dataset.cast_column("photo", datasets.Image()).cast_column("sketch", datasets.Image())
    source = tmp_path / "source"
    if layout == "parquet":
        dataset.to_parquet(source / "train.parquet")
        (source / "README.md").write_text("---\nlicense: mit\n---\nMy own card")
    elif layout == "arrow":
        dataset.save_to_disk(source)
    else:
        write_pack({"train": [row | dict.fromkeys(("photo", "sketch"), field["bytes"]) for row in rows]}, source)
    run_push("dataset", f"me/own-{layout}", "--source", source)
    files = hub.repositories["dataset", f"me/own-{layout}"].files
    assert len(files) == 3 and not any(b"private-" in content for content in files.values())
    assert (b"license: mit" in files["README.md"] and b"My own card" in files["README.md"]) == (layout == "parquet")
    expected = load_image(image_path)
    image_path.unlink()
    loaded = datasets.load_dataset(f"me/own-{layout}")["train"]
    assert list(loaded["style"]) == [None, "ink"] and mean_absolute_error(loaded[1]["sketch"], expected) == 0


@pytest.mark.parametrize("layout", ["directories", "halves"])
def test_staged_dataset_has_a_column_for_each_image_of_a_pair(tmp_path, layout):
    stylized, photo, flags = make_blank_image((32, 32)), Image.new("RGB", (32, 32), "red"), []
    files = {"train/1.png": concatenate_horizontally(stylized, photo)}
    if layout == "directories":
        files, flags = {"in/1.png": stylized, "out/1.png": photo}, ["--stylized-column", "in", "--photo-column", "out"]
    for name, image in files.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True)
        image.save(tmp_path / "source" / name)
    run_push("dataset", "me/own", "--source", tmp_path / "source", "--stage-dir", tmp_path / "staged", *flags)
    (row,) = datasets.Dataset.from_parquet(str(tmp_path / "staged/data/train-00000.parquet"))
    assert mean_absolute_error(row["stylized"], stylized) == mean_absolute_error(row["photo"], photo) == 0


def test_push_dataset_rejects_other_sources_before_creating_repository(hub, pairs, tmp_path):
    incomplete = shutil.copytree(pairs, tmp_path / "pairs", ignore=shutil.ignore_patterns("README.md"))
    for source, message in ((PHOTOS, "pairs need"), (tmp_path / "missing", "not exist"), (incomplete, "incomplete")):
        with pytest.raises(SystemExit, match=message):
            run_push("dataset", "me/pairs", "--source", source)
    assert not hub.repositories


@pytest.mark.parametrize("streaming_flags", [[], ["--streaming"]])
def test_push_dataset_deletes_stale_shards_and_result_trains(hub, pairs, tmp_path, streaming_flags):
    source, repo_id = shutil.copytree(pairs, tmp_path / "pairs"), f"me/pairs{len(streaming_flags)}"
    (source / "secret.txt").write_text(TOKEN)
    train_shard, stale_shard = next(source.glob("data/train-*")), source / "data/train-999999999.parquet"
    shutil.copy(train_shard, stale_shard)
    run_push("dataset", repo_id, "--source", source)
    stale_shard.unlink()
    run_push("dataset", repo_id, "--source", source)
    expected_files = ["README.md", "data/test-000000002.parquet", f"data/{train_shard.name}"]
    assert sorted(hub.repositories["dataset", repo_id].files) == expected_files
    options = "--adversarial 0 --perceptual 0 --size 32 --widths 8 8 16 16 --batch-size 2 --max-steps 2".split()
    training_cli.main(["--dataset", repo_id, "--output-dir", str(tmp_path / "run"), *options, *streaming_flags])
    assert FDNN.from_pretrained(tmp_path / "run").generator.config.training[0]["data"] == [repo_id]
    run_push("model", "me/trained", "--source", tmp_path / "run")
    assert b"4 images in" in hub.repositories["model", "me/trained"].files["README.md"]


@pytest.mark.parametrize(
    ("status", "message"), [(401, "hf auth login"), (402, "paid plan"), (403, "no write access"), (429, "rate limit")]
)
def test_push_explains_http_error_and_retry_succeeds(hub, pairs, status, message):
    hub.error_status = status
    with pytest.raises(SystemExit, match=message):
        run_push("dataset", "me/pairs", "--source", pairs)
    hub.error_status = None
    run_push("dataset", "me/pairs", "--source", pairs)
    assert len(hub.repositories["dataset", "me/pairs"].files) == 3


def test_push_explains_missing_token(hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(SystemExit, match="no Hub token"):
        run_push("model", "me/fdnn")
