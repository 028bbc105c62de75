import pytest

from denoised.chat.lines import LineLimits, Lines

INDENTED = LineLimits(least_indent=4)
BLOCK = LineLimits(one_block=True)


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("limits", "text", "kept", "end"),
    [
        (INDENTED, "a\n    b\n\n     c\n  d\n    e", "a\n    b\n\n     c", "limit"),
        (INDENTED, "a\r\n    b\r\nc", "a\r\n    b", "limit"),
        (INDENTED, "a\n    b\n  ", "a\n    b\n  ", None),
        (BLOCK, "x\n\n    y\nz\n\nThis code", "x\n\n    y\nz", "block"),
        (BLOCK, "x\n```\nThis code", "x", "block"),
        (BLOCK, "\n\ndef f():\n    pass\n", "\n\ndef f():\n    pass\n", None),
        (LineLimits(), "x\n\ny\n```", "x\n\ny\n```", None),
    ],
)
def test_a_reply_ends_before_the_line_that_breaks_a_limit(limits, text, kept, end, size):
    lines = Lines(limits)
    passed = ""
    for start in range(0, len(text), size):
        if not lines.end:
            passed += lines.feed(text[start : start + size])
    assert (passed + lines.flush(), lines.end) == (kept, end)


def test_an_overdue_reply_ends_with_its_line():
    lines = Lines(LineLimits(seconds=1))
    assert lines.feed("a\nb") == "a\nb"
    lines.is_overdue = True
    assert (lines.feed("c\nd"), lines.end) == ("c", "limit")
