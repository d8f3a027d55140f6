"""The tutorial shows the files that its commands use."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def shown(language: str) -> str:
    page = (REPOSITORY / "docs/tutorial.md").read_text(encoding="utf-8")
    (block,) = re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)
    return block


def test_the_config_and_the_first_row_are_those_of_the_examples():
    config = (REPOSITORY / "examples/tutorial.yaml").read_text()
    assert shown("yaml") == re.sub(r"^#.*\n", "", config, flags=re.MULTILINE)
    assert (REPOSITORY / "examples/big_cats.jsonl").read_text().startswith(shown("jsonl"))
