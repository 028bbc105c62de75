"""A real Chromium. As a program, it says by its status whether there is one."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_QUIET = ["--disable-quic", "--disable-gpu"]


def _executable(playwright):
    found = [os.environ.get("CHROMIUM"), *map(shutil.which, _NAMES)]
    found.append(playwright.chromium.executable_path)
    return next((path for path in found if path and Path(path).exists()), None)


@contextmanager
def chromium():
    """Yields None where there is none."""
    with sync_playwright() as playwright:
        if not (path := _executable(playwright)):
            yield None
            return
        with playwright.chromium.launch(executable_path=path, args=_QUIET) as browser:
            yield browser


if __name__ == "__main__":
    with sync_playwright() as started:
        sys.exit(not _executable(started))
