import subprocess
import sys
import threading
import time

import pytest

from autotune.hardware import node_meter as background
from autotune.hardware.node import node_meter
from autotune.hardware.node_meter import await_reading
from tests.conftest import cli, cli_json, wait_until
from tests.fakes.bmc import DCMI_READING, PASSWORD, USER, Redfish, install_ipmitool, make_certificate

CHASSIS, POWER = "/redfish/v1/Chassis/1", "/redfish/v1/Chassis/1/Power"


def end_reading(monkeypatch):
    """No meter may go on asking once its test's fake is gone."""
    monkeypatch.setattr(background, "_UNWATCHED_S", 0)
    wait_until(lambda: all(thread.name != "autotune-node-meter" for thread in threading.enumerate()))


@pytest.fixture(autouse=True)
def _short_lived_threads(monkeypatch):
    monkeypatch.setattr(background, "_LONGEST_RETRY_S", 0.05)
    yield
    end_reading(monkeypatch)


def acpi(sysfs, number=0, place="device", watts=431, **files):
    hwmon = sysfs.put(sysfs.root / f"class/hwmon/hwmon{number}", name="power_meter")
    defaults = {"power1_average": watts * 10**6, "power1_average_interval": 2000, "power1_is_battery": 0}
    return sysfs.put(hwmon / place, **defaults | files)


def watts():
    return await_reading(node_meter(), 20)


def trouble():
    meter = node_meter()
    assert await_reading(meter, 20) is None
    assert USER not in meter.trouble and PASSWORD not in meter.trouble
    return meter.trouble


@pytest.mark.parametrize("place", [".", "device"])
def test_acpis_meter_is_found_among_others(sysfs, place):
    sysfs.put(sysfs.root / "class/hwmon/hwmon0", name="amdgpu", power1_average=10**8)
    acpi(sysfs, 1, place, 12, power1_is_battery=1)
    acpi(sysfs, 2, place, 90, power1_oem_info="Module Power Socket 0")
    assert node_meter() is None
    acpi(sysfs, 3, place, power1_oem_info="Intel(R) Node Manager")
    assert (watts(), node_meter().interval_s) == (431, 2)


@pytest.mark.parametrize("content", ["0", "", "4294967295000"])
def test_a_missing_reading_is_none_until_the_meter_recovers(sysfs, content):
    folder, meter = acpi(sysfs), node_meter()
    assert await_reading(meter, 20) == 431
    sysfs.put(folder, power1_average=content)
    wait_until(lambda: meter.read() is None)
    assert "--static-power" in meter.trouble
    sysfs.put(folder, power1_average=500 * 10**6)
    assert wait_until(meter.read) == 500 and meter.trouble is None


def test_crays_counter_is_preferred_and_timed_by_its_own_stamps(sysfs):
    acpi(sysfs)
    folder = sysfs.put(sysfs.root / "cray/pm_counters", energy="1000 J 1700000000000000 us")
    meter, seconds = node_meter(), iter(range(1, 1000))

    def advance_and_read():
        second = next(seconds)
        sysfs.put(folder, next=f"{1000 + 750 * second} J {1700000000 + second}000000 us")
        (folder / "next").rename(folder / "energy")
        return await_reading(meter, 0.3)

    assert await_reading(meter, 0.3) is None
    assert wait_until(advance_and_read) == 750


def test_an_older_cray_gives_its_power(sysfs):
    sysfs.put(sysfs.root / "cray/pm_counters", energy="1000 J", power="310 W")
    assert watts() == 310


@pytest.fixture
def ipmitool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))  # a real ipmitool is out of reach
    monkeypatch.setenv("AUTOTUNE_IPMI", "127.0.0.1")
    monkeypatch.setenv("AUTOTUNE_IPMI_USER", USER)
    monkeypatch.setenv("AUTOTUNE_IPMI_PASSWORD", PASSWORD)
    return lambda **behaviour: install_ipmitool(tmp_path / "bin", **behaviour)


def test_ipmi_is_used_only_when_configured(ipmitool, monkeypatch):
    calls = ipmitool()
    monkeypatch.delenv("AUTOTUNE_IPMI")
    assert node_meter() is None and not calls.exists()
    monkeypatch.setenv("AUTOTUNE_IPMI", "local")
    assert watts() == 412 and calls.read_text().startswith("-I open dcmi power reading|")


def test_a_slow_ipmitool_does_not_block_and_gets_the_password_unseen(ipmitool, sysfs):
    acpi(sysfs)
    calls, meter, began_s = ipmitool(delay_s=1), node_meter(), time.monotonic()
    assert meter.read() is None and time.monotonic() - began_s < 0.5
    assert await_reading(meter, 20) == 412
    arguments, password = calls.read_text().splitlines()[0].split("|")
    assert "-H 127.0.0.1" in arguments and PASSWORD not in arguments and password == PASSWORD


@pytest.mark.parametrize(
    ("behaviour", "remedy"),
    [
        (None, "Install it"),
        ({"status": 1, "stderr": "Could not open device at /dev/ipmi0"}, "ipmi_devintf"),
        ({"status": 1, "stderr": f"Unable to establish a session as {USER}:{PASSWORD}"}, "AUTOTUNE_IPMI_PASSWORD"),
        ({"status": 1, "stderr": "DCMI request failed because: Invalid command (c1)"}, "supports DCMI"),
        ({"stdout": DCMI_READING.replace("activated", "deactivated")}, "power monitoring"),
        ({"stdout": DCMI_READING.replace("412", "0")}, "power monitoring"),
    ],
)
def test_a_failure_of_ipmi_has_its_remedy(ipmitool, behaviour, remedy):
    if behaviour:
        ipmitool(**behaviour)
    assert remedy in trouble()


@pytest.mark.parametrize(("name", "value"), [("", "1"), ("", "true"), ("", f"me:{PASSWORD}@bmc"), ("_PASSWORD", "")])
def test_wrongly_configured_ipmi_asks_nobody(ipmitool, monkeypatch, name, value):
    calls = ipmitool()
    monkeypatch.setenv(f"AUTOTUNE_IPMI{name}", value)
    assert f"AUTOTUNE_IPMI{name}" in trouble() and not calls.exists()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def redfish(certificate, monkeypatch):
    with Redfish(certificate) as service:
        for name, value in {"": service.url, "_USER": USER, "_PASSWORD": PASSWORD, "_CA_FILE": certificate}.items():
            monkeypatch.setenv(f"AUTOTUNE_REDFISH{name}", str(value))
        yield service
        end_reading(monkeypatch)


@pytest.mark.parametrize("path", ["", "/redfish/v1/", CHASSIS, POWER])
def test_redfish_finds_the_power_from_any_level(redfish, monkeypatch, path):
    monkeypatch.setenv("AUTOTUNE_REDFISH", redfish.url + path)
    assert watts() == 344


def test_redfish_reads_the_newer_schema_behind_a_redirect(redfish):
    redfish.pages[CHASSIS] = f"{redfish.url}{CHASSIS}/"
    redfish.pages[f"{CHASSIS}/"] = {"EnvironmentMetrics": {"@odata.id": f"{CHASSIS}/Metrics"}}
    redfish.pages[f"{CHASSIS}/Metrics"] = {"PowerWatts": {"Reading": 512.5}}
    assert watts() == 512.5


@pytest.mark.parametrize("by_link", [False, True])
def test_redfish_never_leaves_the_configured_host(redfish, certificate, by_link):
    with Redfish(certificate) as other:
        redfish.pages[CHASSIS] = {"Power": {"@odata.id": other.url + POWER}} if by_link else other.url + CHASSIS
        assert "another host" in trouble() and not other.requests


@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ({POWER: {"PowerControl": [{"PowerConsumedWatts": None}]}}, "no power reading"),
        ({POWER: [1]}, "no power reading"),
        ({POWER: b"<html>"}, "not JSON"),
        ({POWER: 503}, "HTTP 503"),
        ({POWER: POWER}, "HTTP 308"),
        ({"/redfish/v1/Chassis/Disks": {"PowerWatts": {"Reading": 30}}}, f"/redfish/v1/Chassis/Disks, {POWER}"),
    ],
)
def test_an_unusable_redfish_answer_is_explained(redfish, pages, cause):
    redfish.pages |= pages
    assert cause in trouble()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("_CA_FILE", "", "not trusted"),
        ("_CA_FILE", "missing.pem", "cannot be loaded"),
        ("", "http://127.0.0.1:{port}", "https://HOST"),
        ("", f"https://{USER}:{PASSWORD}@127.0.0.1:{{port}}", "The login goes in"),
    ],
)
def test_the_login_is_sent_only_over_verified_tls(redfish, monkeypatch, name, value, cause):
    monkeypatch.setenv(f"AUTOTUNE_REDFISH{name}", value.format(port=redfish.server_port))
    assert cause in trouble() and not redfish.requests


def test_a_refused_login_is_not_repeated(redfish, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_REDFISH_PASSWORD", "wrong")
    meter = node_meter()
    for _ in range(40):
        assert meter.read() is None
        time.sleep(0.05)
    assert "refused the login" in meter.trouble and len(redfish.requests) == 1


def test_doctor_shows_the_meter(sysfs):
    assert cli_json("doctor")["node_meter"] is None
    acpi(sysfs)
    assert "ACPI power meter: 431 W, averaged over 2 s" in cli("doctor").stdout


def test_doctor_shows_why_a_configured_meter_fails(redfish):
    redfish.pages[POWER] = 503
    shown = cli_json("doctor")["node_meter"]
    assert (shown["name"], shown["power_w"]) == ("Redfish", None) and "HTTP 503" in shown["trouble"]


def test_finding_a_meter_imports_nothing_heavy():
    code = "import sys, autotune.hardware.node as node, autotune.measure.node; node.node_meter(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "scipy", "optuna", "ssl", "http.client"} & set(loaded)


def test_an_unforeseen_failure_is_a_missing_reading_with_a_reason():
    meter = background.BackgroundMeter("odd", 1.0, lambda: 1 / 0, 0.01)
    assert await_reading(meter, 10) is None
    assert "ZeroDivisionError" in meter.trouble
