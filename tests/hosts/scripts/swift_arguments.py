"""Prints the names of ms-swift's arguments as JSON. Megatron-SWIFT's are parsed, since it needs Megatron."""

import ast
import dataclasses
import json
from pathlib import Path

import swift
from swift.arguments import BaseArguments, PretrainArguments, RLHFArguments


def fields_of(*classes):
    return {field.name for each in classes for field in dataclasses.fields(each) if field.init}


megatron = fields_of(BaseArguments) | {
    field.target.id
    for file in (Path(swift.__file__).parent / "megatron/arguments").glob("*.py")
    if file.name != "export_args.py"
    for each in ast.parse(file.read_text()).body
    if isinstance(each, ast.ClassDef)
    for field in each.body
    if isinstance(field, ast.AnnAssign) and not field.target.id.startswith("_")
}
print(json.dumps([sorted(fields_of(PretrainArguments, RLHFArguments)), sorted(megatron)]))
