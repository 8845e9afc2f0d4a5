"""Whatever is done to a valid input, its parser gives a result or a sentence, and nothing else."""

from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autotune.config import project_options
from autotune.errors import InputError
from autotune.hardware.simulated import MODELS
from autotune.robustness.variants import parse_variant
from autotune.secrets import redact_arguments, secrets_in
from autotune.space.space_file import read_axes
from autotune.store.modules import read_modules, read_profile
from autotune.store.recommendation import Recommendation
from tests.analysis.test_budget import MODULES, PROFILE
from tests.store.test_formats import FORMAT_1

RANGES = MODELS["a100"].ranges()
PARSERS = {
    "space": (lambda path: read_axes(str(path), RANGES, {}), (FORMAT_1 / "space.toml").read_text()),
    "recommendation": (Recommendation.load, (FORMAT_1 / "recommendation.json").read_text()),
    "modules": (read_modules, MODULES),
    "profile": (read_profile, PROFILE),
    "project": (lambda _: project_options(), '[tool.autotune]\nstorage = "a.db"\n'),
    "variant": (lambda path: parse_variant(path.read_text()), "big=N=1 echo 'a b'"),
}


@pytest.mark.parametrize("name", PARSERS)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(at=st.floats(0, 1), cut=st.integers(0, 6), junk=st.text("0-9.e%[]{}=,;\"'\n aé", max_size=4))
def test_damaged_input(name, at, cut, junk):
    (parse, valid), path = PARSERS[name], Path("pyproject.toml")
    path.write_text(valid)
    assert parse(path)
    path.write_text(valid[: (start := int(at * len(valid)))] + junk + valid[start + cut :])
    with suppress(InputError):
        assert parse(path)


@given(
    st.sampled_from(["--password={}", "--hf-token {}", "WANDB_API_KEY={}", "--db postgresql://me:{}@host/db"]),
    st.text("abcXYZ019-_+/", min_size=8).map("Q{}".format),
)
def test_a_secret_is_hidden_and_known_for_the_log(form, secret):
    arguments = form.format(secret).split()
    assert secret not in " ".join(redact_arguments(arguments))
    assert secrets_in(arguments) == [secret]


@pytest.mark.parametrize(
    ("name", "old", "new"), [("space", "\n", "\r"), ("profile", "\n", "\r"), ("modules", "cpu_at_", "CPU At ")]
)
def test_another_way_to_write_a_file_gives_the_same(name, old, new):
    (parse, valid), plain, other = PARSERS[name], Path("plain.toml"), Path("other.toml")
    plain.write_text(valid)
    other.write_text(valid.replace(old, new))
    assert parse(other) == parse(plain)
