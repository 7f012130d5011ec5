import io
import json
import zipfile

import pytest
from PIL import Image

from fdnn import FDNNError
from fdnn.data.datasets import describe_splits, load_training_faces
from fdnn.data.faces import align_row
from fdnn.data.layouts import PairColumns, load_face_splits
from fdnn.data.loading import decode_image
from tests.data.rows import make_image_field
from tests.fake_hub import Repository
from tests.helpers import concatenate_horizontally, encode_to_bytes, max_absolute_error

EXPECTED_PAIRS = [(1, 101), (2, 102)]


def encode_halves(*levels, size=(8, 8)):
    return encode_to_bytes(concatenate_horizontally(*(Image.new("RGB", size, (level,) * 3) for level in levels)))


def make_directory_files(stylized_directory, photo_directory):
    directories = {stylized_directory: 0, photo_directory: 100}
    return {f"{name}/{n}.png": encode_halves(n + offset) for name, offset in directories.items() for n in (1, 2)}


def make_metadata_files(stylized_column="stylized", photo_column="photo"):
    rows = [{f"{stylized_column}_file_name": f"x/{n}.png", f"{photo_column}_file_name": f"y/{n}.png"} for n in (1, 2)]
    metadata = "\n".join(map(json.dumps, rows)).encode()
    return make_directory_files("train/x", "train/y") | {"train/metadata.jsonl": metadata}


def make_zip_files(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return {"train.zip": buffer.getvalue()}


SIDE_BY_SIDE_FILES = {f"train/{n}.png": encode_halves(n, n + 100) for n in (1, 2)}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def read_pairs(source, *columns, streaming=False, split="train"):
    rows = load_face_splits(source, streaming, PairColumns(*columns))[split]
    return [tuple(decode_image(row, name, "row").getpixel((0, 0))[0] for name in ("stylized", "photo")) for row in rows]


@pytest.mark.parametrize(
    ("files", "columns"),
    [
        (make_metadata_files(), ()),
        (make_metadata_files("before", "after"), ("before", "after")),
        (make_metadata_files("conditioning", "image"), ("conditioning",)),
        (make_directory_files("train/A", "train/B"), ()),
        (make_directory_files("A/train", "B/train"), ()),
        (make_directory_files("train_A", "train_B"), ()),
        (make_directory_files("train/B", "train/A"), ("B", "A")),
        (make_directory_files("sketch/people", "photo/people"), ()),
        (make_directory_files("painted", "original"), ("painted", "original")),
        (make_zip_files(make_directory_files("A", "B")), ()),
        (make_directory_files("stylized", "original"), (None, "original")),
        (make_metadata_files("stylized", "original"), (None, "original")),
        ({f"{name[2]}_{name[0]}.png": content for name, content in make_directory_files("A", "B").items()}, ()),
        (SIDE_BY_SIDE_FILES, ()),
        ({f"{n}.png": encode_halves(n + 100, n, size=(6, 8)) for n in (1, 2)}, ("B", "A")),
    ],
)
def test_load_face_splits_reads_each_layout_as_pairs(files, columns, tmp_path):
    assert read_pairs(write_files(tmp_path, files), *columns) == EXPECTED_PAIRS


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("metadata", make_metadata_files()),
        ("directories", make_directory_files("A", "B")),
        ("archive", make_zip_files(SIDE_BY_SIDE_FILES)),
    ],
)
def test_load_face_splits_reads_files_and_archives_on_the_hub(hub, name, files, streaming):
    hub.repositories["dataset", f"me/{name}"] = Repository(True, files)
    assert read_pairs(f"me/{name}", streaming=streaming) == EXPECTED_PAIRS


def test_load_face_splits_selects_a_named_config(hub):
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("first", "second"))
    files = {f"{name}/0.png": encode_halves(n, n) for n, name in enumerate(("first", "second"))}
    hub.repositories["dataset", "me/configs"] = Repository(
        False, files | {"README.md": f"---\nconfigs:\n{configs}---\n".encode()}
    )
    assert read_pairs("me/configs:second") == [(1, 1)]
    with pytest.raises(FDNNError, match="ID:CONFIG"):
        load_face_splits("me/configs")


@pytest.mark.parametrize(
    ("files", "columns", "message"),
    [
        (make_metadata_files("conditioning", "image"), (), "ambiguous: it has the image columns"),
        (make_directory_files("painted", "original"), (), "ambiguous: its directories original, painted"),
        (make_directory_files("candy", "photo") | {"oil/1.png": encode_halves(0)}, (), "ambiguous"),
        (
            make_directory_files("A", "B") | {"A/3.png": encode_halves(3)},
            (),
            "1 files are in only one of them, such as 3",
        ),
        (make_metadata_files(), ("painted",), "no image column or directory painted"),
    ],
)
def test_load_face_splits_rejects_an_ambiguous_layout(files, columns, message, tmp_path):
    with pytest.raises(FDNNError, match=message):
        load_face_splits(write_files(tmp_path, files), columns=PairColumns(*columns))


@pytest.mark.parametrize(
    ("files", "photo_column", "row_count"),
    [
        ({f"{name}/1.png": encode_halves(1) for name in ("ann", "bob", "eve")}, None, 3),
        (make_directory_files("ann", "bob"), "image", 4),
        (make_directory_files("ann", "bob"), "bob", 2),
        (SIDE_BY_SIDE_FILES, "image", 2),
    ],
)
def test_load_face_splits_keeps_plain_photos_unpaired(files, photo_column, row_count, tmp_path):
    rows = load_face_splits(write_files(tmp_path, files), columns=PairColumns(photo=photo_column))["train"]
    assert len(rows) == row_count and "stylized" not in rows[0]


def test_load_training_faces_does_not_read_a_test_directory(tmp_path):
    splits = {"train": 1, "val": 2, "test": 3}
    source = write_files(tmp_path / "A", {f"{name}/0.png": encode_halves(n, n) for name, n in splits.items()})
    train, validation = load_training_faces(source, 8)
    assert [[face.photo.max().item() for face in dataset] for dataset in (train, validation)] == [[1], [2]]


def test_describe_splits_counts_the_rows_without_a_face(portrait, tmp_path):
    write_files(tmp_path, {"blank.png": encode_halves(0), "face.png": encode_to_bytes(portrait)})
    train, validation = load_training_faces(tmp_path, 32)
    train.preload()
    summary = describe_splits(train, validation)
    assert "2 photos" in summary and "1 of 2 checked rows dropped" in summary


def test_align_row_aligns_a_pair_without_landmarks_by_its_photo(photo):
    field = make_image_field(photo.crop((80, 0, 336, 256)))
    pair, expected = (align_row(row, 64, "row") for row in ({"photo": field, "stylized": field}, {"photo": field}))
    assert max_absolute_error(pair.stylized.numpy(), expected.photo.numpy()) == 0


def test_align_row_rejects_an_undeclared_side_by_side_pair(photo):
    image = concatenate_horizontally(*[photo.crop((128, 0, 320, 256))] * 2)
    with pytest.raises(FDNNError, match="side-by-side"):
        align_row({"image": make_image_field(image)}, 64, "row")
