import contextlib
import csv
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autotune.errors import InputError
from autotune.experiments.sweep import measure_all
from autotune.store.sweep_file import Row, format_sweep, read_sweep
from autotune.tuner.tuning import Tuning
from tests.conftest import cli, cli_json
from tests.fakes.sweeps import invented_sweep
from tests.fakes.virtual import World, session_in

PLAIN = "workload,is_default,gpu_cap_w,time_s,energy_j,counter_ipc\na,1,,1.5,300.25,0.5\na,0,200,2,280,\n"
ROWS = [Row("a", "a", True, {}, 1.5, 300.25, {"ipc": 0.5}), Row("a", "a", False, {"gpu_cap_w": 200}, 2, 280)]
reusing_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(tmp_path, text):
    (tmp_path / "sweep.csv").write_bytes(text.encode())
    return read_sweep(tmp_path / "sweep.csv").rows


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", "\t"),
        PLAIN.replace("a,1,,", "a,1,0,"),
        PLAIN.replace("\n", ",remarks\n"),
        PLAIN.replace("workload,is_default", " Workload , Is Default").replace("time_s", "TIME_S"),
        "My sweep,,,,,\n\n" + PLAIN.replace("\na,0", "\n,,,,,\n\na,FALSE").replace(",200,", ",200 W,"),
        PLAIN.replace("gpu_cap_w,time_s,energy_j", "GPU Cap (W),Time (s),Energy [J]"),
        PLAIN.replace("\n", ",CPU_E (J),gpu_name,cpu_temp,gpu_temp_limit,gpu_clock_seen_mhz,time_ms,GPU Cap (W)\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == ROWS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",280,", ",lots,", "line 3: energy_j is 'lots'"),
        (",280,", ",0,", "line 3: time_s and energy_j must be above zero"),
        (",280,", ',"1,280",', "line 3: .* ambiguous"),
        (",280,", ",2,8,", "line 3: It has 7 cells"),
        ("a,0,", "Total,0,", "line 3: This is a row of totals"),
        ("a,1,", "a,0,", "line 2: a has no row with is_default"),
        ("a,0,", "a,1,", "line 3: a has two different default"),
        ("gpu_cap_w", "gpu_cap", "line 1: .* Did you mean gpu_cap_w"),
        ("counter_ipc", "gpu_clk", "line 1: .* Did you mean gpu_clock_mhz"),
        ("counter_ipc", "cpu_govenor", "line 1: .* Did you mean cpu_governor"),
        ("time_s", "time_ms", "line 1: The column time_s is missing. Is it time_ms"),
        ("counter_ipc\na,1,,1.5,300.25,0.5", "energy_gpu_j\na,1,,1.5,300.25,400", "line 2: .* are parts of energy_j"),
        (",2,", ",1e300,", "line 3: time_s is 1e300"),
        (",2,", ",1e-300,", "line 3: time_s is 1e-300"),
        (",200,", ",1e300,", "line 3: gpu_cap_w is 1e.300"),
        (",0.5", ",-1e300", "line 2: counter_ipc is -1e300"),
        pytest.param("counter_ipc", "x," * 100_000, "line 1: It has more than 2,000 columns", id="wide"),
        pytest.param(PLAIN, "," * 200_000, "no header row", id="commas"),
    ],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, PLAIN.replace(old, new))


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        ("1,300.25;1,410", (1300.25, 1410)),
        ("1.300,25;1.410", (1300.25, 1410)),
        ("1\u00a0300,25;1,410", (1300.25, 1.41)),
        ("1'300.25;1 410", (1300.25, 1410)),
        ("1,300,000;1.410", (1300000, 1.41)),
        ("1.410;1.300", (1.41, 1.3)),
        ("1.410;1.300,25", None),
        ("1,300.25;1,41", None),
        ("1.5;1,410", None),
        ("1,300,25;1", None),
    ],
)
def test_thousands_separators_are_read_only_where_they_are_certain(tmp_path, cells, numbers):
    with contextlib.nullcontext() if numbers else pytest.raises(InputError, match="line 2"):
        (row,) = read(tmp_path, f"workload;is_default;gpu_cap_w;time_s;energy_j\na;1;400;{cells}\n")
        assert (row.time_s, row.energy_j) == numbers


@pytest.mark.parametrize("name", ["cpu_clock_mhz", "gpu_clock_mem", "Power limit (W)", "gpu_tdp_w", "cpu_threads"])
def test_a_knob_under_another_name_is_not_averaged_into_the_baseline(tmp_path, name):
    header = f"workload,is_default,gpu_clock_mhz,{name},time_s,energy_j\n"
    observed = "a,1,1410,300,1,9\na,1,1410,301,1,9\na,0,1410,302,1,9\na,0,900,200,2,8\n"
    assert len(read(tmp_path, header + observed)) == 4
    swept = "a,1,1410,300,1,9\na,0,1410,200,2,8\na,0,900,300,2,8\na,0,900,200,3,7\n"
    with pytest.raises(InputError, match="seems to be a knob"):
        read(tmp_path, header + swept)
    assert len(read(tmp_path, header.replace(name, f"note_{name}") + swept)) == 4


def test_an_endless_file_and_one_with_too_many_rows_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="larger than 64 MiB"):
        read_sweep(Path("/dev/zero"))
    monkeypatch.setattr("autotune.store.table._MOST_ROWS", 2)
    assert read(tmp_path, PLAIN) == ROWS
    with pytest.raises(InputError, match="more than 2 rows"):
        read(tmp_path, PLAIN + "a,0,100,3,280,\n")


def test_names_that_look_the_same_are_the_same(tmp_path):
    names = [("r\u00e9s net", "Vision."), ("re\u0301s net", "vision"), ("r\u00e9s\u00a0net", "vision")]
    lines = [f"{workload},{family},1,400,1,1\n" for workload, family in names]
    rows = read(tmp_path, "workload,family,is_default,gpu_cap_w,time_s,energy_j\n" + "".join(lines))
    assert {(row.workload, row.family) for row in rows} == {("r\u00e9s net", "vision")}


@reusing_tmp_path
@given(st.text("=+-@'\",; aé", min_size=1).map(str.strip).filter(bool), st.floats(1e-9, 1e9))
def test_any_name_and_number_survive_the_round_trip_and_no_cell_is_a_formula(tmp_path, name, time_s):
    rows = [replace(row, workload=name, family=name, time_s=time_s) for row in ROWS]
    assert read(tmp_path, text := format_sweep(rows)) == rows
    assert not list(csv.reader(text.splitlines()))[1][0].startswith(("=", "+", "-", "@"))


@reusing_tmp_path
@given(st.integers(0, len(PLAIN)), st.text(max_size=4))
def test_any_damage_gives_rows_or_a_clear_error(tmp_path, at, junk):
    with contextlib.suppress(InputError):
        assert read(tmp_path, PLAIN[:at] + junk + PLAIN[at + 1 :])


def test_import_is_whole_or_nothing_and_twice_adds_nothing(tmp_path, store):
    text = format_sweep(rows := invented_sweep(2).rows)
    (tmp_path / "in.csv").write_text(text + "job9,x\n")
    assert "line 20" in cli("import", "in.csv", status=2).stderr
    assert store.studies() == []
    (tmp_path / "in.csv").write_text(text)
    assert [cli_json("import", "in.csv")["trials"] for _ in range(2)] == [18, 0]
    for ours, theirs in zip(read(tmp_path, cli("export", "--all").stdout), rows, strict=True):
        assert replace(ours, energy_j=pytest.approx(ours.energy_j)) == theirs
    assert "warp_size" in cli_json("counters")["dropped"]


def test_replay_keeps_to_its_trials(tmp_path):
    (tmp_path / "in.csv").write_text(format_sweep(invented_sweep(3).rows))
    results = cli_json("replay", "in.csv", "--trials", 2, "--seeds", 2, "--noise", 0.01, "--cold")["results"]
    assert [(each["workload"], each["seed"]) for each in results] == [
        (f"job{n}", s) for n in range(3) for s in range(2)
    ]
    assert all(each["trials"] <= 2 and "gpu_clock_mhz" in each["setting"] for each in results)


def test_a_sweep_measures_each_setting_as_often_as_asked_also_over_two_runs(store):
    for repeats in (1, 2):
        measure_all(tuning := Tuning.begin(session_in(World()), store), repeats)
    settings = [trial.setting for trial in store.trials(tuning.history.study)]
    assert {settings.count(setting) for setting in tuning.space.settings} == {2}
