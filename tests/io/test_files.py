import pytest

from fdnn import FDNNError
from fdnn.io.files import atomic_write, lock_directory, redact_local_path


def test_atomic_write_keeps_previous_content_on_failure(tmp_path):
    path = tmp_path / "new" / "file.txt"
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("first")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary_path:
        temporary_path.write_text("second")
        raise KeyboardInterrupt
    assert path.read_text() == "first"
    assert list(path.parent.iterdir()) == [path]


def test_lock_directory_rejects_second_run_until_released(tmp_path):
    with lock_directory(tmp_path), pytest.raises(FDNNError, match="Another run"), lock_directory(tmp_path):
        pass
    with lock_directory(tmp_path), lock_directory(tmp_path, enabled=False):
        pass


def test_lock_directory_deletes_only_own_temporary_files(tmp_path):
    for name in (f".{32 * 'a'}.partial", ".notes.partial"):
        (tmp_path / name).touch()
    with lock_directory(tmp_path):
        assert [path.name for path in tmp_path.glob("*.partial")] == [".notes.partial"]


def test_redact_local_path_keeps_only_hub_ids(tmp_path):
    assert redact_local_path("user/dataset") == "user/dataset"
    assert redact_local_path(tmp_path / "private" / "faces") == "faces"
