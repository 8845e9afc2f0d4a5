import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import paths
from autotune.errors import InputError
from autotune.hardware.knobs import Range
from autotune.hardware.simulated import MODELS
from autotune.search.evidence import ruled_out
from autotune.space.space import MOST_SETTINGS, Space, default_axis
from autotune.space.space_file import read_axes
from autotune.units import quantity

RANGES = MODELS["a100"].ranges()


def axes_of(text, tmp_path):
    (tmp_path / "space.toml").write_bytes(text.encode())
    return read_axes("space.toml", RANGES, {"dram_cap_w": "powercap has no such zone."})


@pytest.mark.parametrize(
    ("text", "axes"),
    [
        ('gpu_cap_w = { min = "200W", max = 300, step = 50 }', {"gpu_cap_w": [200, 250, 300]}),
        ('\ufeff[GPU_Clock_MHz]\r\nValues = ["1.2 GHz", 1005]\r\n', {"gpu_clock_mhz": [1005, 1200]}),
        ('gpu_cap_w = "50%"\ncpu_governor = ["Performance"]', {"gpu_cap_w": [200], "cpu_governor": ["performance"]}),
        ("gpu_clock_mhz = { min = 1370 }", {"gpu_clock_mhz": [1380, 1395, 1410]}),
    ],
)
def test_files_as_people_write_them(text, axes, tmp_path):
    assert axes_of(text, tmp_path) == axes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu_cap = [200]", "Did you mean gpu_cap_w"),
        ("gpu_cap_w = [900]", "takes 100 to 400"),
        ("gpu_clock_mhz = [1000]", "nearest value is 1005"),
        ("gpu_cap_w = { min = 300, max = 200 }", "no value from 300 to 200"),
        ("gpu_cap_w = { step = 0.0001 }", "more than 1000"),
        ("gpu_cap_w = 250W", "in quotes"),
        ("gpu_cap_w = [true]", "Write it as"),
        ("dram_cap_w = [20]", "no such zone"),
        ("cpu_governor = { min = 1 }", "takes words"),
        ("format = 2", "Upgrade"),
        ("", "names no knob"),
        pytest.param("#" * 70_000, "larger than", id="large"),
    ],
)
def test_bad_files_get_a_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        axes_of(text, tmp_path)


@pytest.mark.parametrize("preset", paths.bundled("search_spaces", ".toml"))
def test_presets_give_a_space(preset):
    assert len(Space.grid(RANGES, read_axes(preset, RANGES, {})).settings) > 2


def test_a_large_space_is_bounded_and_keeps_every_knob_and_no_pointless_pair():
    space = Space.grid(RANGES, {name: default_axis(name, known) for name, known in RANGES.items()})
    assert len(space.settings) <= MOST_SETTINGS and set(space.knobs) == set(RANGES)
    assert len(space.values("gpu_clock_mhz")) >= 12
    assert not any(s.get("cpu_governor") == "powersave" and "cpu_freq_mhz" in s for s in space.settings)


def test_a_cap_that_was_already_lowered_is_not_raised():
    assert max(default_axis("gpu_cap_w", Range.spanning(100, 400, 275, 5))) == 275


def test_a_failure_rules_out_the_likely_knob_only():
    failed, start = [{"gpu_clock_mhz": 900, "gpu_cap_w": 200}], {"gpu_clock_mhz": 1410, "gpu_cap_w": 400}
    asked = [{"gpu_clock_mhz": 800}, {"gpu_clock_mhz": 1000}, {"gpu_cap_w": 150}, {}]
    assert ruled_out(asked, failed, [], start) == [True, False, False, False]
    assert ruled_out(asked, failed, [{"gpu_clock_mhz": 700}], start) == [False, False, True, False]


@given(st.integers(1, 5000), st.sampled_from(["", " "]), st.sampled_from(["MHz", "mhz", "GHz", "GHZ"]))
def test_frequencies_in_any_spelling(mhz, gap, unit):
    assert quantity(f"{mhz / 1000 if unit[0] == 'G' else mhz}{gap}{unit}", "MHz", "x") == mhz


@given(st.text(), st.sampled_from(["W", "%", "s"]))
def test_any_text_is_a_quantity_or_a_clear_error(text, unit):
    with contextlib.suppress(InputError):
        assert quantity(text, unit, "x") >= 0


def test_a_bare_five_is_no_slowdown_limit():
    with pytest.raises(InputError, match="ambiguous"):
        quantity("5", "%", "--max-slowdown")


def test_turbo_that_was_found_off_is_not_among_all_its_values():
    assert default_axis("cpu_boost", Range(("off", "on"), "off")) == ["off"]
