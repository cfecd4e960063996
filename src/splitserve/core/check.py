"""The outcome of one check."""

from typing import Literal, NamedTuple

Status = Literal["ok", "warn", "fail"]


class Check(NamedTuple):
    name: str
    status: Status
    detail: str  # what was found and, unless that is ok, what to do
