"""Keeping the credentials in --env-kwargs out of every file but config.json."""

import re
from collections.abc import Iterator
from typing import Any

REDACTED = "<redacted>"
SECRET_NAME = re.compile(
    r"(?:^|_)(?:\w*(?:password|passwd|passphrase|secret|token|apikey)|secret_\w+|key|pwd|credentials?|auth"
    r"|authorization|cookie)$"
)
# Names such as obs_key select an entry of a dictionary.
LOOKUP_KEY_NAME = re.compile(r"(?:obs|observation|state|goal|reward|action|info|image|camera|sensor|task)_key$")
URL_SECRET = re.compile(r"(://[^/:@\s]*:)[^/\s]+(?=@)|([?&][\w-]*(?:key|token|secret|password)=)[^&\s]+", re.I)


def is_secret(name: str, value: object) -> bool:
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    if not SECRET_NAME.search(snake_case_name) or LOOKUP_KEY_NAME.search(snake_case_name):
        return False
    if isinstance(value, int | float):  # a numeric `key` is a keyframe or a random seed
        return "pass" in snake_case_name
    return bool(value)


def redact(value: Any) -> Any:
    """A copy of a JSON value without the entries whose names denote credentials, and without passwords in URLs."""
    if isinstance(value, dict):
        return {name: REDACTED if is_secret(str(name), item) else redact(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if isinstance(value, str):
        return URL_SECRET.sub(rf"\1\2{REDACTED}", value)
    return value


def redact_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return flags | {"env_kwargs": redact(flags["env_kwargs"])}


def find_secrets(value: Any) -> Iterator[str]:
    """The values that `redact` removes or alters, as text."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from [str(item)] if is_secret(str(name), item) else find_secrets(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_secrets(item)
    elif isinstance(value, str) and URL_SECRET.search(value):
        yield value


def redact_text(text: str, env_kwargs: dict[str, Any]) -> str:
    """Remove the credentials of `env_kwargs` from a message or a command line."""
    for secret in find_secrets(env_kwargs):
        for spelling in secret, repr(secret)[1:-1]:
            text = text.replace(spelling, REDACTED)
    return text
