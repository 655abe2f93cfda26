"""A JSON Schema's strings as bare text. llguidance has them only with JSON's quotes and escapes."""

import re
from collections.abc import Collection

from llguidance import regex_to_lark

from specformer_jax.tokenizer.json_schema import (
    Branch,
    SchemaError,
    constants_of,
    needs_backtracking,
)
from specformer_jax.tokenizer.lark import ANY_TEXT, quoted

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = "0[48]|[2468][048]|[13579][26]"
_DATE = f"([0-9]{{4}}-({_DAY})|([0-9]{{2}}({_FOURTH})|({_FOURTH})00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI_TEXT = f"([a-zA-Z0-9._~:/?@!$&'()*+,;=-]|%{_HEX}{{2}})*"


def _ipv6_groups(least: int, most: int) -> str:
    if not most:
        return ""
    groups = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}"
    return groups if least else f"({groups})?"


# The formats that llguidance knows.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [_ipv6_groups(8, 8), *(f"{_ipv6_groups(n, n)}::{_ipv6_groups(0, 7 - n)}" for n in range(8))]
    ),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
# An escape, a class of characters, or any other character.
_REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def bare_string(branch: Branch) -> str:
    """The body of a terminal."""
    try:
        return " & ".join(_conditions(branch)) or ANY_TEXT
    except (TypeError, ValueError, OverflowError) as error:
        raise SchemaError(f"a string's keyword has a wrong value ({error})") from None


def _conditions(branch: Branch) -> list[str]:
    conditions = []
    if (values := constants_of(branch)) is not None:
        texts = (quoted(value) or '""' for value in values if isinstance(value, str))
        conditions.append(f"({' | '.join(texts)})")
    for part in branch:
        if "minLength" in part or "maxLength" in part:
            most = int(part["maxLength"]) if "maxLength" in part else ""
            conditions.append(f"/(?s:.{{{int(part.get('minLength', 0))},{most}}})/")
        # A strict tool with such a pattern has been refused.
        if "pattern" in part and not needs_backtracking(part["pattern"]):
            conditions.append(_regex(_anywhere(part["pattern"])))
        if part.get("format") in _FORMATS:
            conditions.append(_regex(_FORMATS[part["format"]]))
    return conditions


def text_without_lines(starts: Collection[str]) -> str:
    """In which no line starts so. With `~` in its place, a `maxLength` would exhaust llguidance."""

    def line(starts: Collection[str]) -> str:
        firsts = sorted({start[0] for start in starts} - {"\n"})
        choices = [rf"[^\n{''.join(firsts)}][^\n]*", *([] if "\n" in starts else [""])]
        for first in firsts:
            rests = [start[1:] for start in starts if start[0] == first]
            choices += [first + line(rests)] if all(rests) else []
        return f"({'|'.join(choices)})"

    return _regex(rf"{line(starts)}(\n{line(starts)})*")


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _anywhere(pattern: str) -> str:
    """A schema's pattern is searched for, unless it has anchors. A terminal's must match whole."""
    choices, depth = [""], 0
    for token in _REGEX_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            choices.append("")
        else:
            choices[-1] += {"^": "\0^", "$": "\0$"}.get(token, token)
    return "|".join(
        ("" if "\0^" in choice else "(?s:.*)")
        + re.sub("\0[$^]", "", choice)
        + ("" if "\0$" in choice else "(?s:.*)")
        for choice in choices
    )
