import multiprocessing
import pickle
import shutil

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from fdnn import FDNNError
from fdnn.data.datasets import FaceBatch, FaceDataset, StreamingFaceDataset, collate_faces, load_training_faces
from fdnn.data.loading import load_splits, split_train_validation
from tests.data.rows import make_image_field, make_numbered_rows, write_dataset
from tests.helpers import PHOTOS, make_blank_image

STREAM_OPTIONS = {"batch_size": 2, "seed": 0}
requires_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")


def get_numbers(faces):
    return [face.photo[0, 0, 0, 0].item() for face in faces]


@pytest.fixture(scope="module")
def numbered_source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("numbered")
    return write_dataset(directory, 2, train=make_numbered_rows(range(20)), test=make_numbered_rows([200, 201]))


@given(row_count=st.integers(0, 5000))
@example(row_count=100_000)
def test_split_train_validation_partitions_rows(row_count):
    train, validation = split_train_validation(row_count)
    assert sorted(train + validation) == list(range(row_count))
    assert min(1, row_count // 10) <= len(validation) <= min(128, row_count / 10)


def test_load_training_faces_holds_out_every_tenth_row(numbered_source):
    train, validation = load_training_faces(numbered_source, 32)
    assert get_numbers(validation) == [9, 19] and get_numbers(train) == [*range(9), *range(10, 19)]


def test_load_training_faces_uses_the_validation_split(tmp_path):
    write_dataset(tmp_path, train=make_numbered_rows(range(10)), validation=make_numbered_rows([50]))
    train, validation = load_training_faces(tmp_path, 32)
    assert len(train) == 10 and get_numbers(validation) == [50]


def test_load_splits_rejects_invalid_sources(tmp_path):
    with pytest.raises(FDNNError, match="no images and no Parquet"):
        load_splits(tmp_path)
    with pytest.raises(FDNNError, match="not a dataset"):
        load_splits(__file__)
    with pytest.raises(FDNNError, match="no train split, only test"):
        load_training_faces(write_dataset(tmp_path, test=make_numbered_rows([1])), 32)


def test_face_dataset_substitutes_the_next_row_for_one_without_a_face():
    blank_row = {"image": make_image_field(make_blank_image())}
    assert get_numbers(FaceDataset([blank_row, *make_numbered_rows([1, 2])], 32, "faces")) == [1, 1, 2]
    with pytest.raises(FDNNError, match="No face was detected in faces"):
        FaceDataset([blank_row], 32, "faces")[0]


def test_face_dataset_names_a_corrupt_row():
    valid = make_image_field(make_blank_image())
    rows = [{"photo": valid, "stylized": field} for field in (valid, {"bytes": b"junk", "path": None})]
    with pytest.raises(FDNNError, match="pairs, row 1, column stylized"):
        FaceDataset(rows, 32, "pairs").preload()


def test_face_dataset_cache_respects_its_capacity():
    dataset = FaceDataset(make_numbered_rows(range(3)), 32, "faces", cache_bytes=2 * 4 * 32**2)
    dataset.preload()
    dataset.rows = make_numbered_rows(range(10, 13))
    assert get_numbers(dataset) == [0, 1, 12]


def test_cached_pair_equals_the_aligned_pair_in_values_and_layout(photo):
    row = {"photo": make_image_field(photo), "stylized": make_image_field(photo.convert("L"))}
    dataset = FaceDataset([row], 32, "pairs")
    aligned, cached = (FaceBatch.concatenate([dataset[0]]) for _ in range(2))
    for name in ("photo", "stylized", "valid_mask"):
        torch.testing.assert_close(getattr(cached, name), getattr(aligned, name), check_stride=True)
    assert torch.equal(cached.geometry.to_array(), aligned.geometry.to_array())


def test_face_dataset_is_picklable(numbered_source):
    dataset = load_training_faces(numbered_source, 32)[0]
    assert get_numbers(dataset) == get_numbers(pickle.loads(pickle.dumps(dataset)))


@requires_fork
def test_face_dataset_runs_the_detector_in_data_loader_workers(tmp_path):
    shutil.copytree(PHOTOS, tmp_path / "photos")
    expected = load_training_faces(tmp_path / "photos", 64)[0].take([0, 1])
    dataset = load_training_faces(tmp_path / "photos", 64)[0]
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    (batch,) = DataLoader(dataset, 2, collate_fn=collate_faces, **options)
    assert torch.allclose(batch.photo, expected.photo, atol=1.01 / 255)


@pytest.mark.parametrize("world_size", [1, 2, 3])  # two ranks divide the files, and three divide the rows
def test_streaming_dataset_shards_are_disjoint_from_each_other_and_from_validation(world_size, numbered_source):
    shards = []
    for rank in range(world_size):
        stream_options = STREAM_OPTIONS | {"rank": rank, "world_size": world_size}
        train, validation = load_training_faces(numbered_source, 32, stream_options)
        shards += get_numbers(train)
    assert get_numbers(validation) == [9, 19] and sorted(shards) == [*range(9), *range(10, 19)]


def test_streaming_dataset_excludes_validation_photos_in_every_style(tmp_path):
    rows = [row | {"stylized": row["image"], "style": style} for style in "ab" for row in make_numbered_rows(range(10))]
    train, validation = load_training_faces(write_dataset(tmp_path, train=rows), 32, STREAM_OPTIONS)
    assert get_numbers(validation) == [9, 9] and sorted(get_numbers(train)) == sorted(2 * list(range(9)))
    assert (train.row_count, train.style_names) == (20, ["a", "b"])


def test_streaming_dataset_resumes_with_the_same_blocks(numbered_source, monkeypatch):
    monkeypatch.setattr(StreamingFaceDataset, "BLOCK_STEPS", 4)
    dataset = load_training_faces(numbered_source, 32, STREAM_OPTIONS)[0]
    blocks = [get_numbers(dataset.get_block(step)) for step in (0, 3, 4, 12)]
    assert blocks[0] == blocks[1] and len({*blocks[0], *blocks[2]}) == 16
    assert get_numbers(pickle.loads(pickle.dumps(dataset)).get_block(12)) == blocks[3]


class BlockReader(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __getitem__(self, step):
        return get_numbers(self.dataset.get_block(step))


@requires_fork
def test_streaming_dataset_gives_workers_the_rows_of_the_main_process(numbered_source, monkeypatch):
    monkeypatch.setattr(StreamingFaceDataset, "BLOCK_STEPS", 4)
    dataset = load_training_faces(numbered_source, 32, STREAM_OPTIONS)[0]
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    reader, steps = BlockReader(dataset), [0, 4, 8, 12, 16]
    dataset.get_block(0)  # the workers inherit an open iterator
    assert list(DataLoader(reader, sampler=steps, **options)) == [reader[step] for step in steps]
    assert get_numbers(DataLoader(dataset, **options)) == get_numbers(dataset)
