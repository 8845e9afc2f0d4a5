"""What `-o` names is written through, and stays what it is."""

import os
from pathlib import Path

import pytest

from autotune import paths
from autotune.cli.console import write_file
from autotune.errors import AutotuneError, InputError
from autotune.store.recommendation import Recommendation

RESULT = Recommendation.untuned("job", "edp")
writers = pytest.mark.parametrize("write", [lambda path: write_file(path, "edp"), RESULT.save], ids=["text", "result"])


@writers
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_written_through_and_the_file_keeps_its_mode(write, link):
    Path("real").touch(0o600)
    link("real", "link")
    write(Path("link"))
    assert Path("link").samefile("real") and "edp" in Path("real").read_text()
    assert Path("real").stat().st_mode & 0o777 == 0o600


@writers
def test_a_pipe_and_a_device_are_written_through(write):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(Path("pipe"))
        assert "edp" in reader.read() and Path("pipe").is_fifo()
    terminal, device = os.openpty()
    write(Path(os.ttyname(device)))
    assert os.read(terminal, 1)
    os.close(terminal)
    os.close(device)


def test_a_descriptor_of_a_file_is_appended_to():
    Path("log").write_text("before\n")
    with open("log", "a") as log:
        write_file(Path(f"/dev/fd/{log.fileno()}"), "after")
    assert Path("log").read_text() == "before\nafter"


@writers
@pytest.mark.parametrize("name", [".", "/", "loop", "unread"])
def test_what_cannot_be_written_is_an_error(write, name, monkeypatch):
    monkeypatch.setattr(paths, "_READER_WAIT_S", 0)
    os.symlink("loop", "loop")
    os.mkfifo("unread")
    with pytest.raises(AutotuneError, match="Choose another path"):
        write(Path(name))
    assert Path("loop").is_symlink() and Path("unread").is_fifo()


def test_an_output_is_checked_beforehand():
    Path("file").touch()
    os.symlink("missing/file", "link")
    for name in ("new", "file", "/dev/null"):
        paths.require_writable(Path(name))
    paths.require_writable(Path("missing/file"), new_folders=True)
    for name in (".", "missing/file", "file/file", "link"):
        with pytest.raises(InputError, match="cannot be written"):
            paths.require_writable(Path(name))


def test_two_writers_with_one_process_id_do_not_clash_and_a_name_may_be_long(tmp_path, monkeypatch):
    file = tmp_path / ("n" * 255)
    with monkeypatch.context() as patch:

        def be_overtaken(_):
            patch.undo()
            paths.write_output(file, "the other's")

        patch.setattr(os, "fsync", be_overtaken)
        paths.write_output(file, "ours")
    assert file.read_text() == "ours"
