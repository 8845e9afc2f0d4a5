"""`run --distributed --to-completion` in real processes, on two fake nodes."""

from autotune import paths
from tests.conftest import JOB, descendant, has_own_traceback, wait_until

UNTOUCHED = (500_000, 0, 0)


def test_both_jobs_finish_at_the_start_when_the_leaders_guard_is_killed(on_two_nodes):
    cards, tasks = on_two_nodes("run", "--distributed", "--to-completion", JOB, "--", "marked", "--steps", 500)
    wait_until(lambda: all(card.state != UNTOUCHED for card in cards))
    descendant(tasks[0].pid, "guard").kill()
    wait_until(lambda: all(card.state == UNTOUCHED for card in cards))
    assert [task.poll() for task in tasks] == [None, None]
    said = [task.communicate(timeout=100)[1] for task in tasks]
    assert [task.returncode for task in tasks] == [1, 0], said
    assert "The guard has ended" in said[0] and not any(map(has_own_traceback, said))
    assert [log.read_text().split() for log in paths.home().glob("logs/*.log")] == [["finished"]] * 2
    assert [card.state for card in cards] == [UNTOUCHED] * 2
