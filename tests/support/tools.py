"""What a test does when a tool that it needs is not installed."""

import pytest


def missing(request, advice):
    """Skips the test, or under `--require-tools`, which CI gives, fails it."""
    if request.config.getoption("require_tools"):
        pytest.fail(advice, pytrace=False)
    pytest.skip(advice)
