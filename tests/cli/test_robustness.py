import json
import shlex

from tests.conftest import JOB, cli, cli_json


def test_a_fragile_variant_is_found_stored_and_cleared(card, tmp_path):
    (tmp_path / "space.toml").write_text("gpu_clock_mhz = [900]")
    job = f"{shlex.quote(JOB)} marked"
    variants = ["--variant", f"sturdy={job}", "--variant", f"fragile={job} --crash-below 0.8"]
    found = json.loads(
        cli("robustness", "--json", "--space", "space.toml", "--require-robust", *variants, status=1).stdout
    )
    assert (found["result"], found["recommended"], found["setting"]) == ("unstable", {"gpu_clock_mhz": 900}, {})
    assert found["variants"]["fragile"]["failed_settings"] == [{"gpu_clock_mhz": 900}]
    assert card.state == (500_000, 0, 0)
    assert len(cli_json("failures --clear")["failures"]) == 1
    assert cli_json("failures")["failures"] == []


def test_a_nan_at_one_setting_is_a_failure(card, tmp_path):
    (tmp_path / "space.toml").write_text("gpu_clock_mhz = [900]")
    result = cli_json("run", "--no-robustness", "--space", "space.toml", JOB, "--", "marked", "--nan-below", 0.8)
    assert (result["verdict"], result["failed_settings"]) == ("keep", [{"gpu_clock_mhz": 900}])


def test_run_checks_a_proxy_in_both_real_frameworks_by_default(tmp_path):
    (tmp_path / "space.toml").write_text("cpu_freq_mhz = [800]")
    found = cli_json("run", "--simulate", "xeon", "--space", "space.toml", "--trials", 2, "mlp_jax")["robustness"]
    assert found["basis"] == "proxy"
    assert cli_json("studies show")["verdict"]  # the latest study is the job's, not a proxy's
    for name, framework in (("mlp_jax", "jax"), ("mlp_tf", "tensorflow")):
        assert found["variants"][name]["loss"] and framework in found["variants"][name]["software"]["frameworks"]
