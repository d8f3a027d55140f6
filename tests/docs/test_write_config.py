"""The config reference is complete, and up to date with the schema."""

from collections.abc import Iterator
from typing import Literal, get_args, get_origin

import pytest

import write_config
from tigon.config.schema import TrainConfig


def choices(annotation: object) -> Iterator[str]:
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else choices(argument)


def test_the_page_is_up_to_date():
    page = write_config.PAGE.read_text(encoding="utf-8")
    assert page == write_config.render(), "Run: python docs/write_config.py"
    assert write_config.ARGUMENTS_PAGE.read_text(encoding="utf-8") == write_config.render_arguments()


def test_every_training_key_is_in_exactly_one_section():
    sections = TrainConfig.__bases__
    assert [key for section in reversed(sections) for key in section.model_fields] == [
        *TrainConfig.model_fields
    ]


@pytest.mark.parametrize("section", write_config.SECTIONS, ids=lambda section: section.__name__)
def test_a_description_names_the_choices(section):
    descriptions = write_config.descriptions(section)
    assert descriptions.keys() == section.model_fields.keys()
    unnamed = [
        (key, choice)
        for key, field in section.model_fields.items()
        for choice in choices(field.annotation)
        if choice not in (field.default, "auto") and f"`{choice}`" not in descriptions[key]
    ]
    assert unnamed == []
