"""Patterns for JSON Schema's string formats. llguidance applies its own only inside JSON."""

# llguidance's formats also take the year 0, February 29 of any year, and a leap second at any time.
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DATE = (
    "(([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)-(02-([01].|2[0-8])|(0[13-9]|1.)-..)"
    f"|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
)
REAL_MOMENTS = {
    "date": f"^{_REAL_DATE}$",
    "date-time": f"^{_REAL_DATE}T..:..:[0-5]",
    "time": "^..:..:[0-5]",
}

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_OF_DAY = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_OF_YEAR = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_IN_URI = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _groups(least: int, most: int) -> str:
    """Matches this many of an IPv6 address's groups, with colons between them."""
    if not most:
        return ""
    some = f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}})"
    return some if least else f"{some}?"


_SHORTENED = [f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8)]

# A string of a format matches all of its patterns.
FORMATS = {
    "date": [_DATE, _REAL_DATE],
    "time": [_TIME],
    "date-time": [f"{_DATE}T{_TIME}", f"{_REAL_DATE}T.*"],
    "duration": [f"P({_OF_YEAR}({_OF_DAY})?|{_OF_DAY}|[0-9]+W)"],
    "uuid": [f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"],
    "email": [rf"{_ATOM}(\.{_ATOM})*@{_HOST}"],
    "hostname": [_HOST],
    "uri": [f"[a-zA-Z][a-zA-Z0-9+.-]*:{_IN_URI}(#{_IN_URI})?"],
    "ipv4": [rf"{_OCTET}(\.{_OCTET}){{3}}"],
    "ipv6": ["|".join([_groups(8, 8), *_SHORTENED])],
}
