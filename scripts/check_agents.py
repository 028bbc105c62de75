"""Runs real coding agents against a real server with a scripted model, set up as our docs say.

Usage: .venv/bin/python -m scripts.check_agents FOLDER [AGENT...]      (needs npm, unshare and ip)
The agents are installed in FOLDER, and each run's files stay there. Each gets an empty home and a
clean environment. They and the server then run in a network namespace that has only loopback.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from denoised.fetch.starter import base_folder
from harness import forks, scripted
from harness.agents import script
from harness.agents.programs import AGENTS, Agent
from harness.llama_source import llama_source
from harness.pictures import shape_on_white
from harness.server import Server

CONTEXT = 65536  # as in the docs
_DOCS = Path(__file__).parents[1] / "docs" / "clients.md"
_PATIENCE = 600  # seconds
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_AUTOUPDATER": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "CONTINUE_TELEMETRY_ENABLED": "0",
    "CONTINUE_METRICS_ENABLED": "0",
}


def _set_up(agent: Agent, home: Path) -> dict[str, str]:
    """Writes the file that the docs show for an agent, or returns the variables that they show."""
    pattern = rf"\*\*{agent.heading}\*\*(?:, in `~/(.*?)`)?.*?```\w+\n(.*?)```"
    found = re.search(pattern, _DOCS.read_text(), re.DOTALL)
    assert found, f"the docs have no set-up for {agent.heading}"
    name, text = found.groups()
    if not name:
        return dict(word.split("=", 1) for word in shlex.split(text) if "=" in word)
    (home / name).parent.mkdir(parents=True)
    (home / name).write_text(text)
    return {}


def _write_project(project: Path) -> None:
    (project / "calc.py").write_text(script.CALC)
    shape_on_white("circle", "red").save(project / "shot.png")
    for index in range(script.FILLERS):
        (project / f"filler{index}.txt").write_text(script.filler(index))


def _check(name: str, installed: Path, folder: Path) -> Iterator[tuple[str, object]]:
    agent = AGENTS[name]
    home, project, scratch = (folder / name for name in ("home", "project", "tmp"))
    for empty in home, project, scratch:
        empty.mkdir()
    _write_project(project)
    path = f"{installed / 'node_modules/.bin'}:{os.environ['PATH']}"
    environment = {"HOME": str(home), "TMPDIR": str(scratch), "PATH": path}
    environment |= _NO_TELEMETRY | _set_up(agent, home)
    model, projector = scripted.write_files(folder, CONTEXT)
    template = llama_source() / "models/templates/google-gemma-4-31B-it.jinja"
    prelude = "from harness import scripted; scripted.install('harness.agents.script:reply')"
    flags = "-m", model, "--mmproj", projector, "--chat-template-file", template, "--port", 8081
    with (
        Server(folder, *flags, prelude=prelude, env={"AGENT": name}) as server,
        (folder / "output.txt").open("w") as log,
    ):
        command = [*agent.command, script.TASK]
        options = {"cwd": project, "env": environment, "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, stdout=log, stderr=log, timeout=_PATIENCE, **options)
        records = server.records("generation_complete")
        errors = server.records("request_error")
    seen = Counter(json.loads((folder / script.REPORT).read_text()))
    written = project / "long.py"
    yield "a tool loop", seen["result"]
    yield "its thinking is kept across calls", seen["thought"]
    yield "a long file", written.exists() and written.read_text().strip() == script.LONG.strip()
    yield "a picture", seen["picture"]
    if agent.search:
        before, after = records[3:5]
        is_cached = after["cached_tokens"] > 0.95 * before["prompt_tokens"]
        yield "a tool search keeps the cached prompt", seen["definition"] and is_cached
    read = sum(record["prompt_tokens"] - record["cached_tokens"] for record in records)
    has_finished = done.returncode == 0 and seen["finished"]
    yield "past the context limit", has_finished and seen["summaries"] > 0 and read > CONTEXT
    causes = {record["cause"] for record in errors}
    yield "no request is refused", causes <= {"context_length_exceeded", "cancelled"}
    cached = sum(record["cached_tokens"] for record in records)
    print(f"{name}: {len(records)} requests, {cached / (cached + read):.0%} of prompts cached")
    for record in errors:
        print(f"{name}: {record['error']}")


def _in_namespace(installed: Path, names: list[str]) -> bool:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    forks.enable()
    has_failed = False
    for name in names:
        package = installed / "node_modules" / AGENTS[name].package / "package.json"
        print(f"{name}: version {json.loads(package.read_text())['version']}", flush=True)
        folder = installed / "runs" / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for check, is_right in _check(name, installed, folder):
            is_expected = check not in AGENTS[name].cannot
            outcome = "ok" if is_right else "FAILED" if is_expected else "not in this agent"
            print(f"{name}: {check}: {outcome}", flush=True)
            has_failed = has_failed or outcome == "FAILED"
    return has_failed


def main(folder: str, *names: str) -> int:
    installed = Path(folder).absolute()
    if "IN_NAMESPACE" in os.environ:
        return _in_namespace(installed, list(names or AGENTS))
    packages = {AGENTS[name].package for name in names or AGENTS}
    if missing := [name for name in packages if not (installed / "node_modules" / name).exists()]:
        subprocess.run(["npm", "install", "--prefix", installed, *missing], check=True)
    base_folder()  # these two may have to be downloaded
    llama_source()
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "scripts.check_agents"]
    environment = os.environ | {"IN_NAMESPACE": "1"}
    return subprocess.run([*command, folder, *names], env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
