import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_wizard import files
from llama_wizard.errors import BadInputError, UserError


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "new" / "file"
    files.write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as file:
        file.write(b"half")
        file.flush()
        assert path.read_text() == "old"
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_full_disk_is_explained_and_loses_nothing(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files.write_text(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UserError, match=r"No space left on device.*LLAMA_WIZARD_HOME"):
        files.write_text(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_writers_at_once_never_mix(tmp_path):
    texts = [letter * 100_000 for letter in "abcdefgh"]

    def write_then_read(text):
        files.write_text(tmp_path / "file", text)
        return (tmp_path / "file").read_text()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_then_read, texts)) <= set(texts)


def test_home_expands_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LLAMA_WIZARD_HOME", "~/state")
    assert files.home() == tmp_path / "state"


@pytest.mark.parametrize(("content", "problem"), [(b"{", "not valid JSON"), (b"[]", "not hold a JSON object")])
def test_a_damaged_model_file_is_named(tmp_path, content, problem):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(BadInputError, match=rf"config\.json .*{problem}"):
        files.read_model_json(tmp_path / "config.json")


def test_a_link_stays_a_link_and_its_target_keeps_its_permissions(tmp_path):
    target, link = tmp_path / ("é" * 127), tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target.name)
    files.write_text(link, "new")
    assert link.is_symlink() and target.read_text() == "new" and target.stat().st_mode & 0o777 == 0o600


def test_a_fifo_is_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(UserError, match="not a regular file"):
        files.write_text(pipe, "new")
    assert pipe.is_fifo()


def test_what_a_killed_run_left_is_removed_and_work_in_progress_is_not(tmp_path):
    folder = tmp_path / "[work]"
    (folder / ".a[1].0123abcd.partial").mkdir(parents=True)
    (folder / ".a[1].0123abcd.partial" / "wheel").touch()
    (folder / ".a[1].4567abcd.partial").write_text("half")
    with files.replacing(folder / "a[1]") as file, files.scratch_folder(folder, "a[1]") as scratch:
        file.write(b"slow")
        file.flush()
        (scratch / "kept").touch()
        files.write_text(folder / "a[1]", "quick")
        assert (scratch / "kept").exists()
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a[1]": "slow"}
