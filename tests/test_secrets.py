import shlex

import pytest

from autotune.job.target import Target
from autotune.secrets import redact_arguments, secrets_in


@pytest.mark.parametrize(
    "words", [["--eos_token", "</s>"], ["--pad-token=<pad>"], ["model.bos_token=<s>"], ["--time_per_token", "0.25"]]
)
def test_a_tokenizers_token_is_no_secret_and_the_command_can_be_pasted(words):
    assert not secrets_in(words)
    assert shlex.split(Target(("./train", *words)).typed) == ["./train", *words]


@pytest.mark.parametrize("name", ["token", "hub_token", "hf-token", "backend_token", "super_token", "password"])
def test_other_tokens_are(name):
    assert redact_arguments([f"--{name}", "abcdef", f"--{name}=abcdef"]) == [f"--{name}", "***", f"--{name}=***"]
