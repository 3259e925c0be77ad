"""The schemas that Pydantic writes for ordinary fields. EmailStr needs email-validator."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Field


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Point(NamedTuple):
    x: float
    y: float


class Address(BaseModel):
    street: str
    floor: int | None = None


class Closed(BaseModel, extra="forbid"):
    name: str


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    age: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    age: int


class Number(BaseModel):
    op: Literal["number"]
    value: float


class Negation(BaseModel):
    op: Literal["not"]
    of: Annotated["Number | Negation", Field(discriminator="op")]


TYPES: dict[str, Any] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "bytes": bytes,
    "any": Any,
    "optional": str | None,
    "union": int | str,
    "literal": Literal["a", "b", 3],
    "enum": Colour,
    "int enum": Level,
    "bounded int": Annotated[int, Field(ge=1, lt=100)],
    "positive float": pydantic.PositiveFloat,
    "multiple": Annotated[int, Field(multiple_of=5)],
    "bounded str": Annotated[str, Field(min_length=2, max_length=20)],
    "pattern": Annotated[str, Field(pattern=r"^\d{3}-[A-Z]+$")],
    "deprecated": Annotated[int, Field(deprecated=True)],
    "decimal": decimal.Decimal,
    "money": Annotated[decimal.Decimal, Field(max_digits=8, decimal_places=2)],
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "timedelta": datetime.timedelta,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "path": pathlib.Path,
    "file path": pydantic.FilePath,
    "url": pydantic.AnyUrl,
    "http url": pydantic.HttpUrl,
    "email": pydantic.EmailStr,
    "secret": pydantic.SecretStr,
    "ipv4": ipaddress.IPv4Address,
    "any address": pydantic.IPvAnyAddress,
    "network": ipaddress.IPv4Network,
    "regex": re.Pattern[str],
    "base64": pydantic.Base64Str,
    "json": pydantic.Json[int],
    "byte size": pydantic.ByteSize,
    "list": list[int],
    "bounded list": Annotated[list[str], Field(min_length=1, max_length=3)],
    "tuple": tuple[int, str],
    "open tuple": tuple[int, ...],
    "named tuple": Point,
    "set": set[str],
    "frozenset": frozenset[int],
    "set of enum": set[Colour],
    "dict": dict[str, Any],
    "dict of lists": dict[str, list[int]],
    "dict by enum": dict[Colour, int],
    "dict by uuid": dict[uuid.UUID, int],
    "bounded dict": Annotated[dict[str, int], Field(min_length=1)],
    "model": Address,
    "closed model": Closed,
    "recursive model": Tree,
    "union of models": Address | Closed,
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "recursive tagged union": Negation,
}


def schemas() -> dict[str, Any]:
    models = {name: pydantic.create_model("Reply", v=(it, ...)) for name, it in TYPES.items()}
    return {name: model.model_json_schema() for name, model in models.items()}
