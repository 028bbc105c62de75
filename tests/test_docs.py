"""The manual: its examples run, its commands parse, and its links lead somewhere."""

import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from denoised.cli import main
from denoised.errors import UsageError
from harness.server import PATIENCE, environment
from scripts import write_options

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# An example runs unless a comment above it says why it cannot.
EXAMPLE = re.compile(r"^( *<!-- not run: .+ -->\n)?( *)```(\w*)\n((?s:.*?))^\2```$", re.MULTILINE)


def examples(page, *, runnable):
    found = EXAMPLE.findall(page.read_text())
    return [
        (language, re.sub(f"(?m)^{indent}", "", code))
        for excuse, indent, language, code in found
        if language in ("sh", "python") and runnable != bool(excuse)
    ]


def prose(page):
    return EXAMPLE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_options_page_is_in_step_with_the_code():
    assert write_options.PAGE.read_text() == write_options.page(), "run scripts.write_options"


def test_links_lead_to_a_file_and_to_a_heading_in_it():
    broken = []
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w-]+\.md)\)", PAGES["README.md"].read_text())
    assert {"README.md", *listed} == PAGES.keys()


def run_python(code):
    """Runs an example in this process, where the clients' libraries are imported only once."""
    names = {"__name__": "example"}
    with redirect_stdout(io.StringIO()) as output:
        exec(code, names)
    names["client"].close()
    return output.getvalue()


def run_shell(code, folder):
    (folder / ".curlrc").write_text("fail-with-body\nsilent\n")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", code],
        cwd=folder,
        env=environment({"PATH": path, "CURL_HOME": str(folder)}),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 0, (code, result.stdout, result.stderr)
    return result.stdout


@pytest.mark.parametrize("name", [n for n, page in PAGES.items() if examples(page, runnable=True)])
def test_the_examples_run_against_the_starter(starter, tmp_path, name):
    starter.complete(max_tokens=1)
    (tmp_path / "audit.jsonl").symlink_to(starter.audit_path)
    for language, code in examples(PAGES[name], runnable=True):
        code = code.replace("localhost:8081", starter.url.removeprefix("http://"))
        assert "8081" not in code.replace(starter.url.rpartition(":")[2], "")
        output = run_python(code) if language == "python" else run_shell(code, tmp_path)
        assert output, code
        assert 'data: {"error"' not in output


def test_the_paths_that_the_pages_name_exist():
    pattern = r"(?<![\w/.-])(?:benchmarks|configs|harness|recipes|scripts|src|tests)/[\w./-]*\w"
    missing = []
    for page in PAGES.values():
        text = page.read_text()
        modules = re.findall(r"python -m ((?:benchmarks|recipes|scripts|tests)\.[\w.]+)", text)
        paths = re.findall(pattern, text) + [f"{name.replace('.', '/')}.py" for name in modules]
        missing += [f"{page.name}: {path}" for path in paths if not (ROOT / path).exists()]
    assert not missing


def test_the_commands_that_cannot_run_here_have_real_flags():
    commands = 0
    for page in PAGES.values():
        for _, code in examples(page, runnable=False):
            pattern = (
                r"(?:^|\s)(?:denoised (serve|check|bench|eval|plan)|scripts/serve)\b([^|&>\n]*)"
            )
            for command, rest in re.findall(pattern, code.replace("\\\n", " ")):
                words = shlex.split(rest, comments=True)
                commands += 1
                try:
                    main.parse([command or "serve", *words], {})
                except UsageError as error:
                    pytest.fail(f"{page.name}: {command}{rest}: {error}")
    assert commands > 10  # or the pattern has stopped finding them
