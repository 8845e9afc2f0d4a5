"""Keeps passwords and tokens out of stores, logs and reports."""

import re
from collections.abc import Sequence

_HIDDEN = "***"
_WORDS = "password|passwd|passphrase|pwd|secret|credentials?|auth|(?:api|access|secret|private|wandb)[_-]?key"
_OF_TOKENIZERS = "eos|bos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|prompt|placeholder|per|first|last|next"
_NOT_A_TOKENIZERS = "".join(rf"(?<![\W_]{word}[_-])(?<!^{word}[_-])" for word in _OF_TOKENIZERS.split("|"))
_NAME = rf"[\w.-]{{0,60}}(?:{_WORDS}|{_NOT_A_TOKENIZERS}token)"
_OPTION = re.compile(rf"-{_NAME}|--key|--pass", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    rf"""(\b{_NAME}["']?\s*[=:]\s*|--{_NAME}\s+|\bbearer\s+)("[^"]*"|'[^']*'|[^\s&;]+)""", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)\S+(@)")
_KNOWN_TOKENS = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|AKIA|glpat-|eyJ)[\w.-]{12,}")


def redact(text: str) -> str:
    """Replace the passwords and tokens in a text with asterisks."""
    text = _URL_PASSWORD.sub(rf"\1{_HIDDEN}\2", text)
    return _KNOWN_TOKENS.sub(_HIDDEN, _ASSIGNMENT.sub(rf"\1{_HIDDEN}", text))


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """Redact a command's arguments, including the value after an option such as --password."""
    after_secret_option = [False, *(bool(_OPTION.fullmatch(argument)) for argument in arguments)]
    return [_HIDDEN if hide else redact(text) for text, hide in zip(arguments, after_secret_option, strict=False)]


def secrets_in(arguments: Sequence[str]) -> list[str]:
    """Return the values that `redact_arguments` hides, so that they can also be taken out of the job's output."""
    found = []
    for plain, shown in zip(arguments, redact_arguments(arguments), strict=True):
        if plain != shown and (match := re.fullmatch("(.*)".join(map(re.escape, shown.split(_HIDDEN))), plain)):
            found += [value for value in match.groups() if len(value) >= 4]
    return found
