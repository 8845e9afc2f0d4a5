from pathlib import Path

import pytest

from autotune.config import amount, project_options
from autotune.errors import InputError


def write(options):
    Path("pyproject.toml").write_text(f"[tool.autotune]\n{options}\n")


@pytest.mark.parametrize(
    ("options", "watts"),
    [
        ('storage = "a.db"', None),
        ("static-power = 0", 0),
        ("static-power = 250", 250),
        ("static_power = 87.5", 87.5),
        ('static-power = "0.3 kW"', 300),
    ],
)
def test_static_power_is_read_from_the_nearest_project(options, watts, monkeypatch):
    write(options)
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert amount(None, "static_power", "W") == watts


@pytest.mark.parametrize("value", ["-5", "true", "nan", "inf", '""', '"250 MHz"', '"1,200"', "[250]", "{w = 1}"])
def test_a_bad_static_power_is_named_with_its_file(value):
    write(f"static-power = {value}")
    with pytest.raises(InputError, match=r"static-power in .*pyproject\.toml cannot be .* 250W"):
        amount(None, "static_power", "W")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("static-power = 1\nstatic_power = 2", "twice"),
        ("static-powr = 1", "Did you mean static-power"),
        ("storage = 5", "text in quotes"),
    ],
)
def test_a_bad_table_is_refused(options, message):
    write(options)
    with pytest.raises(InputError, match=message):
        project_options()
