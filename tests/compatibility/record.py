"""Has a release write the files that test_releases.py opens, and notes the names that it showed.

Usage: .venv/bin/python -m tests.compatibility.record COMMIT
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.server import Server, environment
from tests.compatibility.observe import AUDIT_FLAGS, TOY, names_seen

COMMAND = [sys.executable, "-P", "-m", "denoised"]
KEY_FILE = "# One key a line, and then its label.\nfirst-key Ann's laptop\n\nsecond-key\n"
QUESTIONS = "prompt,expected\nHi,there\nThink anyway.,Done\n"


def record(commit, scratch):
    target = Path(__file__).with_name(commit).resolve()
    target.mkdir(exist_ok=True)
    archive = scratch / "release.zip"
    subprocess.run(["git", "archive", "-o", archive, commit, "src", "configs", "docs"], check=True)
    shutil.unpack_archive(archive, scratch)
    env = {"PYTHONPATH": str(scratch / "src")}

    def run(*arguments):
        command = [*COMMAND, *arguments]
        return subprocess.check_output(command, cwd=scratch, env=environment(env), text=True)

    for config in scratch.glob("configs/*.toml"):
        shutil.copy(config, target)
    key_file = target / "api-keys.txt"
    key_file.write_text(KEY_FILE)

    names = {}
    for form, flag in AUDIT_FLAGS.items():
        folder = scratch / form
        folder.mkdir()
        flags = ["-m", TOY, "-t", 1, flag, "--api-key-file", key_file]
        with Server(folder, *flags, command=COMMAND, env=env) as server:
            server.http.headers["authorization"] = "Bearer first-key"
            seen = names_seen(server)
        names[f"{form} audit"] = seen.pop("audit")
        names |= seen
        log = target / f"audit-{form}.jsonl"
        log.write_text(server.audit_path.read_text().replace(str(TOY.parent), "/models"))
        log.with_suffix(".report.json").write_text(run("audit", "--json", log))

    (scratch / "questions.csv").write_text(QUESTIONS)
    run("eval", "questions.csv", "-m", TOY, "-t", "1")
    shutil.copy(scratch / "questions.replies.jsonl", target)

    for command in ("serve", "check", "bench", "eval", "plan", "audit"):
        help_flag = "--help-all" if "--help-all" in run(command, "--help") else "--help"
        listed = re.findall(r"^  (-.*?)(?:  |$)", run(command, help_flag), re.M)
        names[command] = set(re.findall(r"(?:^|, )(--?[\w-]+)", ", ".join(listed)))
    for command in ("check", "bench", "eval", "plan"):  # these have all the flags of serve too
        names[command] -= names["serve"]
    options_page = (scratch / "docs/options.md").read_text()
    names["variables"] = set(re.findall(r"`(LLAMA_\w+)`", options_page))
    text = json.dumps({kind: sorted(found) for kind, found in names.items()}, indent=1)
    (target / "names.json").write_text(text + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        record(sys.argv[1], Path(name))
