"""Lets a property test try a few examples in the quick tier, and many in the slow one."""

import pytest


def with_examples(*, quick, slow):
    """Runs a test twice, with its parameter `examples` set to each of these counts."""
    counts = [pytest.param(quick, id="few"), pytest.param(slow, id="many", marks=pytest.mark.slow)]
    return pytest.mark.parametrize("examples", counts)
