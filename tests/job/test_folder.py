"""The user hears of what a job changes in the working folder, before it is launched over that again."""

import os
import socket
import sys
from pathlib import Path

import pytest

from autotune.errors import InputError
from autotune.job.folder import Snapshot, WorkingFolder
from autotune.runners.live import Limits
from tests.conftest import cli
from tests.fakes.virtual import World, tune_in, typical


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    for name in ("model.pt", "old.txt", "data/same.txt", ".venv/pyvenv.cfg"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("before")
    return folder


def test_files_that_were_written_made_or_removed_are_listed_once(project):
    said = []
    folder = WorkingFolder(said.append, own_files=[Path("studies.db")])
    assert folder.prepare_launch() and folder.prepare_launch() and not said
    for name in ("model.pt", "data/new.txt", ".venv/cache", "studies.db-journal"):
        Path(name).write_text("changed")
    os.remove("old.txt")
    assert folder.prepare_launch() and folder.prepare_launch()
    folder.tell_of_changes()
    folder.tell_of_changes()
    warning, listing = said
    assert "start again" in warning and "--scratch" in warning
    assert listing.endswith(": data/new.txt, model.pt, old.txt.")


def test_a_socket_such_as_the_probes_is_not_a_changed_file(project):
    before = Snapshot(project)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("probe")
        Path("latest.pt").symlink_to("model.pt")
        assert before.changes_by(Snapshot(project)) == {project / "latest.pt"}


def test_of_a_huge_folder_no_old_file_is_taken_for_new(project):
    before = Snapshot(project, longest_s=0)
    assert not before.is_whole and not before.changes_by(Snapshot(project))


@pytest.mark.parametrize("answer", [True, False])
def test_a_user_who_says_no_gets_one_launch(project, store, answer):
    class Saving(World):
        def start(self):
            super().start()
            Path("model.pt").write_text("trained" * self.launches)

    world, asked = Saving(typical, steps=100), []
    folder = WorkingFolder(lambda _: None, lambda question: asked.append(question) or answer)
    result = tune_in(world, store, limits=Limits(folder=folder))
    assert (len(asked), world.launches > 1, result.conclusive) == (1, answer, answer)


def test_in_a_scratch_copy_each_launch_begins_afresh_and_nothing_is_changed(project, card, tmp_path):
    (tmp_path / "beside.txt").touch()
    Path(".git").mkdir()
    Path("job.py").write_text(
        "open('../beside.txt'); open('.git/commit', 'x')\n"
        "import os, pathlib, sys, time\nmodel = pathlib.Path(__file__).with_name('model.pt')\n"
        "assert model.read_text() == 'before' and os.path.exists('.venv/pyvenv.cfg')\n"
        "model.write_text('after'); os.remove('old.txt'); print(os.getcwd(), file=open(sys.argv[1], 'a'))\n"
        "time.sleep(0.3)"
    )
    done = cli("run", "--scratch", "--max-restarts", 2, project / "job.py", "--", tmp_path / "launches")
    launches = (tmp_path / "launches").read_text().split()
    assert len(launches) > 1 and not os.path.exists(launches[0])
    assert (tmp_path / "beside.txt").exists() and not os.listdir(".git")
    assert Path("model.pt").read_text() == Path("old.txt").read_text() and "Changed in" not in done.stderr


def test_a_folder_cannot_be_copied_into_itself(project, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(project))
    with pytest.raises(InputError, match="TMPDIR"):
        WorkingFolder(sys.exit, scratch=True)
