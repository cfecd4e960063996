"""The protos suit the generators of other languages."""

import importlib
from pathlib import Path

import pytest

NAMES = sorted(file.stem for file in (Path(__file__).parents[2] / "proto").rglob("*.proto"))


@pytest.fixture(params=NAMES)
def proto(request):
    return importlib.import_module(f"splitserve.v1.{request.param}_pb2").DESCRIPTOR


def test_all_are_in_one_go_package_and_one_java_package(proto):
    options = proto.GetOptions()
    assert options.go_package == "splitserve/v1;splitservev1"
    assert options.java_package == "splitserve.v1" and options.java_multiple_files


def test_no_field_has_the_name_of_a_getter_that_java_makes_for_a_string(proto):
    """protoc takes `x` beside `x_bytes`, and writes a class that does not compile."""
    for message in proto.message_types_by_name.values():
        strings = [field.name for field in message.fields if field.type == field.TYPE_STRING]
        assert [name for name in strings if f"{name}_bytes" in message.fields_by_name] == []
