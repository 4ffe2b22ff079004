"""JSON Schemas for structured output: pydantic's, some as zod writes them, and seeded random ones."""

import datetime
import decimal
import enum
import ipaddress
import random
import uuid
from typing import Annotated, Literal

import jsonschema
from pydantic import BaseModel, ConfigDict, Field


class Colour(enum.Enum):
    RED, GREEN, QUOTED = "red", "green", 'bl"ue\n'


class Address(BaseModel):
    street: Annotated[str, Field(min_length=2, max_length=40)]
    code: Annotated[str, Field(pattern=r"^[A-Z]{1,2}\d ?\d[a-z]+$", max_length=7)]


class Person(BaseModel):
    name: Annotated[str, Field(max_length=12)]
    age: Annotated[int, Field(ge=0, lt=130)]
    height: Annotated[float, Field(gt=0.5, le=2.25)]
    home: Address | None = Field(description="Where they live")
    colour: Colour


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=-9, le=9, multiple_of=3)]


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool = True


class Pets(BaseModel):
    pets: Annotated[
        list[Annotated[Cat | Dog, Field(discriminator="kind")]], Field(min_length=1, max_length=3)
    ]
    colours: set[Colour]


class Tree(BaseModel):
    value: int
    children: Annotated[list["Tree"], Field(max_length=1)]


class Event(BaseModel):
    day: datetime.date
    start: datetime.datetime
    at: datetime.time
    key: uuid.UUID
    key4: Annotated[str, Field(json_schema_extra={"format": "uuid4"})]
    host: ipaddress.IPv4Address
    host6: ipaddress.IPv6Address


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")
    price: decimal.Decimal
    pair: tuple[int, str]
    counts: dict[Colour, int]
    tags: dict[Annotated[str, Field(pattern="^x-")], bool]


MODELS = [Person, Pets, Tree, Event, Loose]
SAFE = {"minimum": -9007199254740991, "maximum": 9007199254740991}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


WRITTEN = [
    {"$schema": "http://json-schema.org/draft-07/schema#"}
    | closed(
        email={"type": "string", "format": "email", "pattern": EMAIL, "maxLength": 12},
        count={"type": "integer", **SAFE},
        note={"anyOf": [{"not": {}}, {"type": "string", "pattern": "^a.*"}]},
        pair={
            "type": "array",
            "items": [{"type": "null"}, {"const": [1, {"a": 2.5}]}],
            "additionalItems": False,
        },
    ),
    {"$schema": "http://json-schema.org/draft-04/schema#", "type": "number", "minimum": 0, "maximum": 1e-7}
    | {"exclusiveMinimum": True, "exclusiveMaximum": True},
    closed(big={"type": "integer", "minimum": 9223372036854775800, "maximum": 9.3e18}),
    {"allOf": [{"properties": {"a": {"minimum": 3}}, "required": ["a"]}, {"$ref": "#/$defs/b~1c%20d"}]}
    | {
        "$defs": {
            "b/c d": {"type": "object", "properties": {"a": {"type": "integer", "maximum": 4}, "b": {}}}
        }
    },
    {"type": "object", "properties": {"a": {"type": "null"}, "b": True, "c": False}}
    | {"anyOf": [{"required": ["a"]}, {"required": ["c"]}], "maxProperties": 1},
    {"type": "string", "enum": [1, "ab", "abcd", None, "é🍕"], "maxLength": 2},
    {
        "type": "array",
        "items": {"enum": [*"abcdefghijkl", "a"]},
        "uniqueItems": True,
        "minItems": 3,
        "maxItems": 5,
    },
    {"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": {"type": "boolean"}}
    | {"propertyNames": {"pattern": "^[ab]+$", "maxLength": 2}},
    closed(
        text={"type": "string", "minLength": 3, "maxLength": 600}, same={"minLength": 40, "maxLength": 40}
    ),
    closed(
        half={"type": "number", "multipleOf": 0.25, "exclusiveMinimum": -1, "maximum": 0.6},
        k={"multipleOf": 3000},
    ),
]
PATTERNS = [
    r"^\d{3}-[a-f]{2,4}$",
    r'^["\\\n\t]+$',
    r"^(é|🍕|\u4e2d){2}$",
    r"^[^a-z]{1,4}$",
    r"^(?=.*\d)[a-c\d]{3}$",
]
NAMES = ["a", "ab", "name", "é", 'q"', "two words", "@1", "$ref", "type", "\\"]


def _number(rng):
    kind = rng.choice(["integer", "number"])
    low = rng.choice([-1000, -1.5, -1, 0, 0.001, 1, 99, 12345.678])
    high = low + rng.choice([2.5, 10, 1000, 1e12])
    schema = {"type": kind}
    if rng.random() < 0.7:
        schema[rng.choice(["minimum", "exclusiveMinimum"])] = low
    if rng.random() < 0.7:
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high
    return schema | ({"multipleOf": 2} if rng.random() < 0.2 else {})


def _string(rng):
    low = rng.randrange(4)
    choices = [{}, {"minLength": low}, {"minLength": low, "maxLength": low + rng.choice([0, 5, 70])}]
    return {"type": "string"} | rng.choice([*choices, {"pattern": rng.choice(PATTERNS)}, {"format": "date"}])


def _array(rng, depth):
    low = rng.randrange(3)
    schema = {"type": "array", "items": random_schema(rng, depth - 1), "minItems": low, "maxItems": low + 2}
    return schema | ({"prefixItems": [random_schema(rng, 0)]} if rng.random() < 0.3 else {})


def random_object(rng, depth):
    properties = {name: random_schema(rng, depth - 1) for name in rng.sample(NAMES, rng.randint(1, 3))}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [n for n in properties if rng.random() < 0.7],
    }
    other = rng.choice([{"additionalProperties": False}, {"minProperties": 1}, {}])
    return schema | (
        other if rng.random() < 0.85 else {"additionalProperties": _number(rng), "maxProperties": 4}
    )


def random_schema(rng, depth):
    kind = rng.randrange(8 if depth > 0 else 4)
    if kind < 3:
        return [_number, _string, lambda _: {"type": rng.choice(["boolean", ["integer", "null"]])}][kind](rng)
    if kind == 3:
        return {"enum": rng.sample([0, 1.5, "a", "a\\b", None, True, [], {"k": "v"}], 3)}
    if kind == 4:
        return {"anyOf": [random_schema(rng, depth - 1), random_schema(rng, depth - 1)]}
    if kind == 5:
        return {"oneOf": [_number(rng), _string(rng)]}
    return _array(rng, depth) if kind == 6 else random_object(rng, depth)


def varied(count):
    fixed = [model.model_json_schema() for model in MODELS] + WRITTEN
    return fixed + [random_object(random.Random(seed), 2) for seed in range(count - len(fixed))]


def validate(value, schema):
    validator = jsonschema.validators.validator_for(schema)
    validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER).validate(value)
