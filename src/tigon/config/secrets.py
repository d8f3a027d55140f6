"""Removes secrets from settings before they are saved, printed or sent to a dashboard."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(r"(?i)(^|_)(key|token|secret|password|pin)$")  # Such a value may be all digits.
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Copies JSON-like settings, dropping access tokens and replacing other secrets with `HIDDEN`."""
    return {
        key: _hide_text(value) if key == "reward_kwargs" else _hide_credentials(value)
        for key, value in settings.items()
        if not key.endswith("_token")
    }


def is_secret(key: str) -> bool:
    """Whether a key's value must be left out of error messages."""
    return key == "reward_kwargs" or key.endswith(("_token", "_api_key", "_secret", "_webhook_url"))


def holds_hidden(value: object) -> bool:
    """Whether a setting was copied from a saved config, where its secret is missing."""
    if isinstance(value, dict | list):
        return any(map(holds_hidden, value.values() if isinstance(value, dict) else value))
    return value == HIDDEN


def _hide_text(value: object) -> object:
    """A reward names its own arguments, so any text among them may be a key or a password."""
    if isinstance(value, dict):
        return {key: HIDDEN if _SECRET_NAME.search(key) else _hide_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_hide_text, value))
    return HIDDEN if isinstance(value, str) else value


def _hide_credentials(value: object) -> object:
    if isinstance(value, list):
        return list(map(_hide_credentials, value))
    return _URL_CREDENTIALS.sub(HIDDEN, value) if isinstance(value, str) else value
