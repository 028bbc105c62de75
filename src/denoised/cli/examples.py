"""Reads a user's prompts and expected answers, from JSONL or CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from denoised.errors import StartupError
from denoised.settings.text_files import read_text

Row = tuple[int, dict[str, Any]]  # a line's number, and its values by column

_PROMPT_NAMES = "prompt", "question", "input", "messages"
_EXPECTED_NAMES = "expected", "answer", "target"
_VISIBLE = re.compile(r"[^\s\ufeff]")
_FENCE = re.compile(r"^[ \t]*(?:`{3,}|~{3,})[ \t]*\w*[ \t]*$", re.MULTILINE)  # Markdown's
_TITLE_ROWS = 20  # that may stand above the header


@dataclass(frozen=True)
class Example:
    line: int
    prompt: str | list[dict[str, Any]]  # a user's message, or a whole chat
    expected: tuple[str, ...]  # any of these is right; without one, it is not graded

    @property
    def messages(self) -> list[dict[str, Any]]:
        if isinstance(self.prompt, str):
            return [{"role": "user", "content": self.prompt}]
        return self.prompt


def read_examples(
    path: Path, prompt_column: str | None = None, expected_column: str | None = None
) -> list[Example]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".gz"):
        raise StartupError(f"cannot read {path}: save it as CSV or JSONL")
    text = read_text(path, "the prompts in")
    prompts = [_plain(prompt_column)] if prompt_column else _PROMPT_NAMES
    answers = [_plain(expected_column)] if expected_column else _EXPECTED_NAMES
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    try:
        rows = list(_json_rows(text) if is_json else _csv_rows(text, prompts))
        if not rows:
            raise ValueError("it has no prompts")
        if expected_column and not any(answers[0] in row for _, row in rows):
            raise ValueError(f"it has no column {expected_column!r} (--expected-column)")
        return [
            Example(line, _prompt(line, row, prompts), _expected(line, row, answers))
            for line, row in rows
        ]
    except ValueError as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(name: str) -> str:
    return name.strip().casefold()


def _json_rows(text: str) -> Iterator[Row]:
    """Takes objects one after another, whatever their line breaks, or one array of them."""
    text = _FENCE.sub("", text)  # safe, as no string of JSON holds a whole line
    # Numbers keep their spelling, as answers are compared as text.
    decoder = json.JSONDecoder(parse_float=str)
    at = 0
    line = 1
    while found := _VISIBLE.search(text, at):
        start = found.start()
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno} is not JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError(f"line {line} is nested too deeply") from None
        for row in _as_list(value):
            if not isinstance(row, dict):
                raise ValueError(f'line {line} must hold objects like {{"prompt": "..."}}')
            yield line, {_plain(key): item for key, item in row.items()}
        line += text.count("\n", start, at)


def _csv_rows(text: str, prompts: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    delimiter, header_line, header = _header(text, prompts)
    lines = io.StringIO(text)
    up_to_header = list(islice(lines, header_line))
    is_fenced = any(map(_FENCE.match, up_to_header))
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = header_line + 1
    try:
        for cells in reader:
            if is_fenced and len(cells) == 1 and _FENCE.fullmatch(cells[0]):
                if any(map(_FENCE.match, lines)):
                    raise ValueError(f"a second code block follows line {line}; join the two")
                return
            if any(cell.strip() for cell in cells[len(header) :]):
                advice = f"put a text that has {delimiter!r} in double quotes"
                raise ValueError(f"line {line} has more cells than the header; {advice}")
            if any(map(str.strip, cells)) and [*map(_plain, cells)] != header:
                yield line, dict(zip(header, cells, strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"check the double quotes from line {line} on: {error}") from None


def _header(text: str, prompts: Sequence[str]) -> tuple[str, int, list[str]]:
    """Finds the row that names the prompts' column. Returns its delimiter, line and names."""
    for number, line in enumerate(islice(io.StringIO(text), _TITLE_ROWS), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [*map(_plain, cells)]
            if set(prompts) & set(names):
                known = [name for name in names if name in (*prompts, *_EXPECTED_NAMES)]
                if len(set(known)) < len(known):
                    raise ValueError(f"line {number} has the same column twice; rename one")
                return delimiter, number, names
    raise ValueError(
        f"no header has a column called {' or '.join(prompts)}; add one, or name it with "
        "--prompt-column. A file of JSON lines must end in .jsonl"
    )


def _prompt(line: int, row: dict[str, Any], columns: Sequence[str]) -> str | list[dict[str, Any]]:
    filled = _filled(row, columns)
    if len(filled) != 1:
        names = " and ".join(filled) if filled else "no " + " or ".join(columns)
        raise ValueError(f"line {line} has {names}; --prompt-column names the one to send")
    prompt = row[filled[0]]
    if isinstance(prompt, str):
        return prompt.strip()
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return prompt
    raise ValueError(f"line {line}: {filled[0]} must be a text or a list of messages")


def _expected(line: int, row: dict[str, Any], columns: Sequence[str]) -> tuple[str, ...]:
    filled = _filled(row, columns)
    if not filled:
        return ()
    if len(filled) > 1:
        raise ValueError(f"line {line} has {' and '.join(filled)}; use --expected-column")
    answers = _as_list(row[filled[0]])
    if not all(isinstance(answer, str | int) for answer in answers):
        raise ValueError(f"line {line}: {filled[0]} must be a text, a number or a list of them")
    texts = [str(answer).strip() for answer in answers]
    return tuple(text for text in texts if text)


def _filled(row: dict[str, Any], names: Iterable[str]) -> list[str]:
    return [name for name in names if row.get(name) not in (None, []) and str(row[name]).strip()]
