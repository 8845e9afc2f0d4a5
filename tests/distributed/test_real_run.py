"""`run --distributed --to-completion` in real processes, on two fake nodes."""

import os

from autotune import paths
from tests.conftest import JOB, descendant, has_own_traceback, wait_until
from tests.fakes.gpus import Host

UNTOUCHED = (500_000, 0, 0)


def test_both_jobs_finish_at_the_start_when_the_leaders_guard_is_killed(spawn, tmp_path):
    cards, tasks = [], []
    for rank in ("0", "1"):
        cards.append(Host.at(tmp_path / f"nvml-{rank}").add())
        (tmp_path / "sys" / rank).mkdir()
        node = {"FAKE_NVML": f"nvml-{rank}", "AUTOTUNE_SYSFS": f"sys/{rank}"}
        launcher = {"WORLD_SIZE": "2", "RANK": rank, "MASTER_PORT": "1", "AUTOTUNE_ADDRESS": "127.0.0.1"}
        command = ["-m", "autotune", "run", "--distributed", "--to-completion", JOB, "--", "marked", "--steps", 500]
        tasks.append(spawn(*command, env=os.environ | node | launcher))
    wait_until(lambda: all(card.state != UNTOUCHED for card in cards))
    descendant(tasks[0].pid, "guard").kill()
    wait_until(lambda: all(card.state == UNTOUCHED for card in cards))
    assert [task.poll() for task in tasks] == [None, None]
    said = [task.communicate(timeout=100)[1] for task in tasks]
    assert [task.returncode for task in tasks] == [1, 0], said
    assert "The guard has ended" in said[0] and not any(map(has_own_traceback, said))
    assert [log.read_text().split() for log in paths.home().glob("logs/*.log")] == [["finished"]] * 2
    assert [card.state for card in cards] == [UNTOUCHED] * 2
