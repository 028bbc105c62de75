"""The formats of dates and times, against Python's calendar, and large integers."""

import json
from datetime import date
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from denoised.errors import InvalidRequest
from denoised.grammar.constraints import Constraint
from denoised.grammar.schemas import prepared


def checker(name):
    return checker_of({"type": "string", "format": name})


def checker_of(given):
    schema = prepared(Constraint(kind="json", value=given, param="", strict=True))
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_json_schema(schema))
    return lambda text: matcher.validate_tokens(list(raw := json.dumps(text).encode())) == len(raw)


def is_date(text):
    try:
        return bool(date.fromisoformat(text))
    except ValueError:
        return False


@pytest.mark.parametrize(("name", "rest"), [("date", ""), ("date-time", "T23:59:59.5+01:00")])
def test_exactly_the_days_of_the_calendar_are_allowed(name, rest):
    allows, years = checker(name), [0, 1, 4, 10, 100, 400, 1000, 1900, 2000, 2023, 2024, 2040, 9999]
    for year, month, day in product(years, range(14), [0, 1, 19, 28, 29, 30, 31, 32]):
        text = f"{year:04}-{month:02}-{day:02}"
        assert allows(text + rest) == is_date(text), text


def test_there_is_no_leap_second():
    assert checker("time")("23:59:59Z") and not checker("time")("23:59:60Z")
    assert not checker("date-time")("2024-01-01T23:59:60Z")


def test_an_integer_that_a_double_would_round_is_never_written_wrongly():
    big = 2**53 + 1
    for schema in ({"const": big}, {"enum": [1, {"id": [-big]}]}):
        with pytest.raises(InvalidRequest, match="write it as a string"):
            checker_of(schema)
    assert checker_of({"const": 10**18})(10**18)
    allows = checker_of({"type": "integer", "minimum": big, "maximum": big + 18})
    assert allows(big + 9) and not allows(big - 1) and not allows(big + 19)
