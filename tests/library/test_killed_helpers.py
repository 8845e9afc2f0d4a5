"""What a training is told when its tuner and its guard die together."""

import pytest

from autotune import AutotuneWarning, tuning
from autotune.hardware.guard.client import journal_folder
from autotune.library import training
from tests.conftest import kill


@pytest.mark.parametrize(("is_truncated", "words", "limit_mw"), [(False, "are back", 500_000), (True, "NOT", 200_000)])
def test_the_settings_are_repaired_and_checked(card, guard_of, monkeypatch, is_truncated, words, limit_mw):
    guard = guard_of()
    guard.set({"gpu_cap_w": 200})
    kill(guard)
    for file in journal_folder().iterdir() if is_truncated else []:
        file.write_text("{")
    monkeypatch.setattr(training, "module_command", lambda *_: ["sh", "-c", "sleep 0.1; kill -9 $$"])
    with pytest.warns(AutotuneWarning, match=words), tuning() as tuner:
        tuner._listener.join()
    assert card.limit_mw == limit_mw
