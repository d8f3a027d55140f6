"""Turns pydantic's errors into one message for each key, without showing a secret."""

from collections.abc import Iterator, Mapping

from pydantic import ValidationError

from tigon.config.secrets import is_secret

_REQUIRED_VALUE = {
    "model_name_or_path": "a model's folder or its name on the Hugging Face hub",
    "output_dir": "the folder for the trained model",
}


def display(key: str, value: object) -> str:
    return key if is_secret(key) else f"{key}: {value}"


def value_problems(error: ValidationError, settings: Mapping[str, object]) -> dict[str | None, str]:
    """Returns a message for each key that failed. One that concerns several keys is under None."""
    return dict(_messages(error, settings))


def _messages(error: ValidationError, settings: Mapping[str, object]) -> Iterator[tuple[str | None, str]]:
    # A union fails once for each of its members, and one line about the key is enough.
    for key, detail in {str(d["loc"][0]) if d["loc"] else None: d for d in error.errors()}.items():
        cause = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if key is None:
            yield key, f"{cause}."
        elif settings.get(key) is None and key in _REQUIRED_VALUE:
            yield key, f"{key} is missing. Set it to {_REQUIRED_VALUE[key]}."
        elif settings[key] is None:
            yield key, f"{key} has no value. Give it one, or remove the key."
        elif detail["type"] == "literal_error":
            yield key, f"{key}: {settings[key]} is not supported. Use {detail['ctx']['expected']}."
        else:
            yield key, f"{display(key, settings[key])}: {cause}."
