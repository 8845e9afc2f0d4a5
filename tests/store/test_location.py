"""Finding the store from a working folder that has been deleted."""

import pytest

from autotune.errors import InputError
from autotune.store.location import default_url, resolve


def test_only_a_relative_path_needs_the_working_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "deleted").mkdir()
    monkeypatch.chdir(folder)
    assert resolve("a.db") == f"sqlite:///{folder}/a.db"
    folder.rmdir()
    assert resolve(None) == default_url()
    assert resolve("/a.db") == "sqlite:////a.db"
    with pytest.raises(InputError, match="no longer exists"):
        resolve("a.db")
