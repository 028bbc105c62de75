"""Writes the tables of docs/options.md from the options' own declarations.

Usage: .venv/bin/python -m scripts.write_options
"""

from pathlib import Path

from denoised.settings.flags import flags, groups, help_text, is_switch, off_flags, value_name

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
MARK = "<!-- scripts/write_options.py writes the rest. -->\n"


def row(name, field):
    names = ", ".join(f"`{flag}`" for flag in flags(name, field) + off_flags(name, field))
    value = "" if is_switch(field) else f" `{value_name(field)}`"
    cells = [names + value, help_text(field)]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def page():
    text = PAGE.read_text().partition(MARK)[0] + MARK
    for title, fields in groups():
        text += f"\n## {title}\n\n| Flag | Meaning |\n|---|---|\n"
        text += "".join(row(name, field) for name, field in fields.items())
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
