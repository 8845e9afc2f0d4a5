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


def test_a_nan_at_one_setting_is_a_failure_and_keep_is_not_checked(card, tmp_path):
    (tmp_path / "space.toml").write_text("gpu_clock_mhz = [900]")
    result = cli_json("run", "--space", "space.toml", JOB, "--", "marked", "--nan-below", 0.8)
    assert (result["verdict"], result["failed_settings"]) == ("keep", [{"gpu_clock_mhz": 900}])
    assert result["robustness"]["reason"] == "not checked, as the verdict changes no setting"
