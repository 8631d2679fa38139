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
