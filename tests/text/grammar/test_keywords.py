"""Keywords about names, repetition and negation, against the jsonschema package."""

import datetime
import decimal
import enum
import json
import pathlib
import random
from typing import Annotated, Literal

import pydantic
import pytest
from grammar_support import closed, is_valid, read, request, spellings, trained_driver
from random_schemas import near, opened, random_schema

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
OBJECT = {"type": "object", "additionalProperties": True}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


@pytest.fixture(scope="module")
def driver(build_dir, tmp_path_factory):
    return trained_driver(build_dir, tmp_path_factory.mktemp("keywords"))


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


# Each schema with valid and invalid values.
CASES = [
    (
        OBJECT
        | {
            "properties": {"ab": {"minimum": 5}, "é": STRING},
            "patternProperties": {"^a": INTEGER, "b$": {"maximum": 7}, "^é/$": {"type": "null"}},
            "additionalProperties": {"type": "boolean"},
        },
        [{"ab": 6, "abc": 1, "z": True}, {"ab": 8}, {"ab": 4}, {"aab": 8}, {"z": 1}, {"é/": None}],
    ),
    (
        closed(a=INTEGER) | {"patternProperties": {"^(a|bb)$": INTEGER, "^c": False}},
        [{"a": 1, "bb": 2}, {"a": 1, "b": 2}, {"a": 1, "c": 2}],
    ),
    (
        OBJECT | {"propertyNames": {"pattern": "^[a-c]+$", "maxLength": 2}, "minProperties": 1},
        [{"ab": 1}, {"abc": 1}, {"d": 1}, {}],
    ),
    (OBJECT | {"propertyNames": {"enum": ["x", "yz"]}}, [{"yz": 1, "x": 2}, {"y": 1}]),
    (
        OBJECT | {"dependentRequired": {"a": ["b", "c"], "b": ["d"]}},
        [{}, {"a": 1}, {"b": 1, "d": 1}, {"a": 1, "b": 1, "c": 1}, dict.fromkeys("abcd", 1)],
    ),
    (
        OBJECT | {"dependentSchemas": {"a": {"properties": {"b": STRING}}}},
        [{"a": 1, "b": 1}, {"b": 1}, {"b": "", "a": 1}],
    ),
    (unique(STRING), [["a", "ab", ""], ["a", "b", "a"], ["", ""], ["a,", "a", "]"]]),
    (unique({"enum": ["ab", "ac", 1, None]}), [["ab", "ac", None, 1], ["ab", "ab"], [1, 1]]),
    (unique(INTEGER | {"minimum": 0, "maximum": 11}, minItems=3), [[1, 10, 11], [10, 1, 1]]),
    (unique({"type": "number", "minimum": 0, "maximum": 1}), [[1, 0.5], [0.5, 0.5]]),
    (unique(closed(a={"type": "boolean"})), [[{"a": True}, {"a": False}], [{"a": True}] * 2]),
    (unique(unique({"enum": [1, 2]})), [[[1, 2], [2, 1], [], [1]], [[1], [1]], [[2, 2]], [[], []]]),
    (unique({}, enum=[[1, 1.0], [1, [2], [2]], [2, 3]]), [[2, 3], [1, 1], [1, [2], [2]]]),
    (unique({}, const=[{"a": 1}, {"a": 2}]), [[{"a": 1}, {"a": 2}], [{"a": 1}]]),
    (STRING | {"pattern": ZOD_EMAIL}, ["a.b@c.de", ".a@c.de", "a..b@c.de", "a@c"]),
    (STRING | {"format": "phone"}, ["any", 1]),
    (STRING | {"not": {"enum": ["a", "a.b"]}}, ["", "a", "ab", "a.b", "aab"]),
    (OBJECT | {"not": {"required": ["a", "b"]}}, [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}]),
    (
        closed(k={"enum": ["n", "s"]}, v={})
        | {
            "if": {"properties": {"k": {"const": "n"}}},
            "then": {"properties": {"v": INTEGER}},
            "else": {"properties": {"v": STRING}},
        },
        [{"k": k, "v": v} for k in "ns" for v in (1, "")],
    ),
    (
        OBJECT | {"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]},
        [{"a": 1, "b": 1}, {"b": 1, "c": 1}, dict.fromkeys("abc", 1), {}],
    ),
    (INTEGER | {"oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 3, 5, 6]),
    ({"type": "array", "contains": {"const": 1}}, [[1, 2], [2], []]),
]


@pytest.mark.parametrize("gemma", [False, True], ids=["json", "gemma"])
def test_chosen_schemas(driver, gemma):
    rng = random.Random(1)
    answers = driver.ask(
        [
            request(s, gemma=gemma, walks=25, texts=[spellings(v, gemma, rng) for v in values])
            for s, values in CASES
        ]
    )
    for (schema, values), answer in zip(CASES, answers, strict=True):
        wanted = [is_valid(schema, value) for value in values]
        assert any(wanted) and not all(wanted), schema
        assert [verdict == "complete" for verdict in answer["texts"]] == wanted, schema
        assert answer["walks"], schema
        for text in answer["walks"]:
            assert is_valid(schema, read(text, gemma)), (schema, text)


def test_an_item_is_not_repeated_in_another_spelling(driver):
    texts = ["[1,1.0]", '[{"a":1,"b":2}, { "b":2,"a":1}]', "[100, 1e2]", '[1,"1",[1],true]']
    assert driver.one(unique({}), texts=texts)["texts"] == ["refused"] * 3 + ["complete"]


def test_a_constant_with_equal_items_cannot_be_unique(driver):
    assert "no value" in driver.one(unique({}, const=[-1, [{}], -1]))["error"]


@pytest.mark.parametrize("pattern", [r"\s", r"\S", r"[^\s]", r"[^\S]"])
def test_doubtful_white_space_is_never_written(driver, pattern):
    """ECMA-262 and Python disagree on these characters."""
    texts = [json.dumps(text, ensure_ascii=False) for text in "\ufeff\x1c\x85 a"]
    *doubtful, space, letter = driver.one(STRING | {"pattern": f"^{pattern}$"}, texts=texts)[
        "texts"
    ]
    assert doubtful == ["refused"] * 3 and {space, letter} == {"complete", "refused"}


def test_whatever_is_written_under_a_negation_is_valid(driver):
    rng = random.Random(2)

    def part():
        return opened(random_schema(rng, 2))

    forms = [
        lambda: {"allOf": [part(), {"not": part()}]},
        lambda: {"if": part(), "then": part(), "else": part()},
        lambda: {"oneOf": [part(), part(), part()]},
    ]
    schemas = [s for s in (rng.choice(forms)() for _ in range(200)) if "$ref" not in json.dumps(s)]
    values = [[near(rng, p, p) for p in [part() for _ in range(6)]] for _ in schemas]
    requests = [
        request(schema, walks=5, texts=[spellings(value, False, rng) for value in some])
        for schema, some in zip(schemas, values, strict=True)
    ]
    finished = 0
    for schema, some, answer in zip(schemas, values, driver.ask(requests), strict=True):
        for value, verdict in zip(some, answer.get("texts", []), strict=False):
            assert verdict != "complete" or is_valid(schema, value), (schema, value)
        for text in answer.get("walks", []):
            assert is_valid(schema, json.loads(text)), (schema, text)
            finished += 1
    assert finished > 400


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


@pytest.mark.parametrize(
    "kind",
    [
        set[str],
        set[Colour],
        pydantic.UUID4,
        pathlib.Path,
        bytes,
        decimal.Decimal,
        Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)],
        dict[Literal["a", "b"], int],
        dict[Colour, datetime.date],
        dict[Annotated[str, pydantic.Field(pattern="^x")], int],
    ],
    ids=str,
)
def test_what_pydantic_emits(driver, kind):
    schema = pydantic.TypeAdapter(kind).json_schema()
    answer = driver.one(schema, walks=20)
    assert answer.get("walks"), answer
    assert all(is_valid(schema, json.loads(text)) for text in answer["walks"])
