"""The elevated guard under the real sudo, for real unprivileged users. The sudoers line lives in a mount namespace."""

import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from autotune.errors import MachineError
from autotune.hardware.guard import install
from tests.conftest import cli_json, wait_until
from tests.fakes.servers import require

UNTOUCHED = (400_000, 0, 0)
# It speaks for its user to the guard: one expression a line in, one answer a line out.
CLIENT = """
import sys
sys.path.insert(0, sys.argv[1])
from autotune.hardware.guard.client import Guard
from autotune.hardware.inventory import Scope
guard = Guard()
for line in sys.stdin:
    try: print(eval(line), flush=True)
    except Exception as error: print(type(error).__name__, error, flush=True)
"""


@pytest.fixture
def machine(card, sysfs, nvml_folder, tmp_path):
    require(
        "needs root, sudo and a system Python from 3.11", "sudo", "unshare", "setpriv", "/usr/bin/python3", root=True
    )
    if (
        subprocess.run(["/usr/bin/python3", "-c", "import tomllib"]).returncode
        or subprocess.run(["unshare", "-m", "true"]).returncode
    ):
        require("needs mount namespaces and a system Python from 3.11", "no such program")
    card.limit_mw = UNTOUCHED[0]
    sysfs.zone()
    with tempfile.TemporaryDirectory() as name:
        (top := Path(name)).chmod(0o755)
        line = cli_json("install-guard", "--folder", top / "guard", "--user", "nobody", "--user", "daemon")["sudoers"]
        (top / "sudoers.d").mkdir()
        (top / "sudoers.d/autotune").write_text(f"Defaults !fqdn, !pam_acct_mgmt, !pam_session\n{line}\n")
        (top / "sudoers.d/autotune").chmod(0o440)
        fakes = {"library": nvml_folder / "libnvidia-ml.so.1", "state": top / "state", "AUTOTUNE_SYSFS": sysfs.root}
        with (top / "guard/policy.toml").open("a") as policy:
            policy.write('knobs = ["gpu_cap_w", "cpu_cap_w"]\nfloors = { gpu_cap_w = "150W" }\n[fakes]\n')
            policy.writelines(
                f'{key} = "{value}"\n' for key, value in (fakes | {"FAKE_NVML": tmp_path / "nvml"}).items()
            )
        yield top


@pytest.fixture
def user(machine):
    clients = []

    def start(name):
        inside = f"mount --bind {machine}/sudoers.d /etc/sudoers.d && exec setpriv --reuid={name} --regid=65534"
        inside += ' --clear-groups "$@"'
        env = {
            "PATH": "/usr/bin:/bin",
            "AUTOTUNE_ELEVATE": f"{machine}/guard",
            "AUTOTUNE_HOME": f"{machine}/home",
            "USER": name,
        }
        command = ["unshare", "-m", "sh", "-c", inside, "sh", "/usr/bin/python3", "-Bc", CLIENT, machine / "guard"]
        clients.append(
            client := subprocess.Popen(
                command, env=env, cwd="/", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        )

        def ask(expression):
            print(expression, file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        ask.opened, ask.process = ask("guard.open(Scope())"), client
        return ask

    yield start
    for client in clients:
        client.communicate()


def test_one_user_tunes_a_second_is_refused_and_a_kill_restores(user, card):
    first, second = user("nobody"), user("daemon")
    assert first("guard.claim(['gpu_cap_w']), guard.set({'gpu_cap_w': 200})") == "({}, None)"
    assert "uid 65534" in second("guard.claim(['gpu_cap_w'])")
    assert card.state == (200_000, 0, 0)
    first.process.kill()
    wait_until(lambda: card.state == UNTOUCHED)


def test_a_forked_child_does_not_keep_its_dead_tuners_guard_alive(user, card):
    first, second = user("nobody"), user("daemon")
    first("guard.claim(['gpu_cap_w']), guard.set({'gpu_cap_w': 200})")
    child = int(first("__import__('os').fork() or __import__('signal').pause()"))
    try:
        first.process.kill()
        wait_until(lambda: second("guard.claim(['gpu_cap_w'])") == "{}")
        assert card.state == UNTOUCHED
    finally:
        os.kill(child, signal.SIGKILL)


def test_requests_outside_the_policy_are_refused(user, card, sysfs):
    assert "may not use" in user("bin").opened
    ask, before = user("nobody"), sysfs.snapshot()
    assert "policy does not allow" in ask("guard.claim(['gpu_cap_w', 'cpu_cap_w', 'gpu_clock_mhz'])['gpu_clock_mhz']")
    for setting in ({"gpu_cap_w": 450}, {"gpu_cap_w": 120}, {"cpu_cap_w": 60}):
        assert "policy keeps" in ask(f"guard.set({setting})")
    assert "cannot be set" in ask("guard.set({'gpu_clock_mhz': 900})")
    assert "outlast" in ask("guard.hold()")
    card.foreign_pid = os.getpid()
    assert "another user" in ask("guard.set({'gpu_cap_w': 200})")
    assert (card.state, sysfs.snapshot()) == (UNTOUCHED, before)


def test_a_users_own_journal_is_never_replayed(user, machine, card):
    from autotune.hardware.guard.journal import Entry

    (machine / "home/journal").mkdir(parents=True)
    (machine / "home/journal/forged.json").write_text(
        json.dumps(vars(Entry(card.uuid.decode(), "gpu_cap_w", [500_000])))
    )
    assert user("nobody").opened.startswith("Undone(restored=[]")
    assert card.writes == 0


@pytest.mark.parametrize("file", ["autotune/hardware/knobs/gpu_cap_w.py", "policy.toml", "."])
def test_a_writable_install_gets_no_sudoers_line_and_does_not_run(user, machine, file):
    os.chown(machine / "guard" / file, 65534, 0)
    with pytest.raises(MachineError, match="other than root"):
        install.sudoers_line(machine / "guard")
    assert "other than root" in user("nobody").opened


def test_elevation_is_opt_in_and_never_on_a_stand_in_for_sysfs(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setenv("AUTOTUNE_ELEVATE", "1")
    assert install.chosen() is None
    monkeypatch.delenv("AUTOTUNE_SYSFS")
    assert install.chosen() == install.FOLDER
    monkeypatch.setenv("AUTOTUNE_ELEVATE", "False")
    assert install.chosen() is None
    monkeypatch.delenv("AUTOTUNE_ELEVATE")
    assert install.chosen() is None


@pytest.fixture
def install_in():
    require("needs root and a system Python", "/usr/bin/python3", root=True)
    return lambda folder: install.install(folder, Path("/usr/bin/python3").resolve(), ["nobody"])


@pytest.mark.parametrize(
    ("file", "is_installed"),
    [
        *((file, False) for file in ("autotune/train.py", "guard", "pynvml.py")),
        *((file, True) for file in ("autotune/train.py", "autotune/hardware/notes.txt")),
    ],
)
def test_an_install_deletes_no_file_that_is_not_its_own(install_in, tmp_path, file, is_installed):
    if is_installed:
        install_in(tmp_path / "x")
    (own := tmp_path / "x" / file).parent.mkdir(parents=True, exist_ok=True)
    own.write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(MachineError, match="no part of an installed guard"):
        install_in(tmp_path / "x")
    assert (own.read_text(), sorted(tmp_path.rglob("*"))) == ("mine", before)


def test_an_install_replaces_an_earlier_one_and_keeps_the_policy(install_in, tmp_path):
    install_in(tmp_path / "x")
    for name in ("autotune/hardware/gone.py", "policy.toml"):
        (tmp_path / "x" / name).write_text("earlier")
    install_in(tmp_path / "x")
    assert not (tmp_path / "x/autotune/hardware/gone.py").exists()
    assert (tmp_path / "x/policy.toml").read_text() == "earlier"


def test_nothing_is_installed_in_a_users_folder(install_in, tmp_path):
    (tmp_path / "theirs").mkdir()
    os.chown(tmp_path / "theirs", 65534, 0)
    with pytest.raises(MachineError, match="other than root"):
        install_in(tmp_path / "theirs/x")
    assert not list((tmp_path / "theirs").iterdir())


def test_a_python_whose_library_a_user_can_change_is_not_run_and_replaces_no_install(install_in, tmp_path):
    install_in(tmp_path / "x")
    launcher = (tmp_path / "x/guard").read_text()
    python, module = tmp_path / "own/bin/python3", tmp_path / "own/lib/python3.11/json/decoder.py"
    for file in (python, module):
        file.parent.mkdir(parents=True)
        file.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
        file.chmod(0o755)
    os.chown(module, 65534, 0)
    with pytest.raises(MachineError, match=r"decoder\.py can be changed"):
        install.install(tmp_path / "x", python, [])
    assert ((tmp_path / "ran").exists(), (tmp_path / "x/guard").read_text()) == (False, launcher)
    (tmp_path / "x/guard").write_text(f"#!{python} -ISB\n")
    assert install.first_writable(tmp_path / "x") == module


def test_a_copy_in_a_virtual_environment_is_judged_by_the_library_that_it_loads(install_in, tmp_path):
    python, module = tmp_path / "venv/bin/python3", tmp_path / "base/lib/python3.11/os.py"
    for file in (python, module):
        file.parent.mkdir(parents=True)
        file.write_text(f"#!/bin/sh\necho {module.parent}\n")
        file.chmod(0o755)
    with pytest.raises(MachineError, match="which is not beside it"):
        install.install(tmp_path / "x", python, [])
    (tmp_path / "venv/pyvenv.cfg").write_text(f"home = {tmp_path}/base/bin\n")
    (tmp_path / "base/bin").mkdir()
    install.install(tmp_path / "x", python, [])
    for searched in (module.parent, module.parents[1], python.parents[1]):
        searched.chmod(0o1777)
        assert install.first_writable(tmp_path / "x") == searched
        searched.chmod(0o755)
    (tmp_path / "common").mkdir()
    (tmp_path / "common").chmod(0o1777)
    (dangling := module.parents[1] / "python311.zip").symlink_to(tmp_path / "common/not/there")
    assert install.first_writable(tmp_path / "x") == tmp_path / "common"
    dangling.unlink()
    os.chown(module, 65534, 0)
    assert install.first_writable(tmp_path / "x") == module


@pytest.mark.parametrize(
    ("link", "target", "theirs"),
    [
        ("lib/python311.zip", "elsewhere/a.so", "elsewhere/a.so"),
        ("lib/libpython3.11.so.1.0", "elsewhere/a.so", "elsewhere/a.so"),
        ("lib/python3.11/json.py", "elsewhere/a.so", "elsewhere"),
        ("lib/python3.11/json.py", "between/link", "between"),
        ("lib/python3.11/lib-dynload", "elsewhere", "elsewhere/a.so"),
        ("lib64", "elsewhere", "elsewhere"),
    ],
)
def test_no_link_hides_a_part_of_python_that_a_user_can_change(install_in, tmp_path, link, target, theirs):
    for name in ("bin/python3", "lib/python3.11/os.py", "elsewhere/a.so", "elsewhere/python3.11/os.py", "x/guard"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!{tmp_path}/bin/python3")
    (tmp_path / "between").mkdir()
    for name, to in {"between/link": "elsewhere/a.so", "elsewhere/loop": "elsewhere", link: target}.items():
        (tmp_path / name).symlink_to(tmp_path / to)
    (tmp_path / "lib/python3.11/self").symlink_to("../python3.11/self")
    assert install.first_writable(tmp_path / "x") is None
    os.chown(tmp_path / theirs, 65534, 0)
    assert install.first_writable(tmp_path / "x").resolve() == tmp_path / theirs


def test_the_sudoers_line_names_the_guard_alone_whatever_its_folder(install_in, tmp_path):
    require("needs sudo", "cvtsudoers")
    install_in(folder := tmp_path / "my tools, v=2")
    line = install.sudoers_line(folder)
    parsed = subprocess.run(["cvtsudoers", "-f", "json"], input=f"{line}\n", text=True, capture_output=True).stdout
    (allowed,) = json.loads(parsed)["User_Specs"][0]["Cmnd_Specs"][0]["Commands"]
    assert allowed["command"].replace("\\", "") == f'{folder}/guard ""'
    with pytest.raises(MachineError, match="cannot safely name"):
        install_in(tmp_path / "any*")
