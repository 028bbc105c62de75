"""What the docs of a release showed still works, and the files stored with it open whole.

Each folder holds the files of one commit. More names may be added, and values may change.
"""

import ast
import json
import tomllib
from pathlib import Path

import pytest

import denoised
from denoised.cli.commands import COMMANDS
from denoised.cli.eval.journal import Journal
from denoised.cli.help import HELP_FLAGS
from denoised.cli.main import parse
from denoised.settings import llama_server
from denoised.settings.flags import all_flags, groups
from harness.server import run_command
from tests.compatibility.observe import AUDIT_FLAGS, TOY, names_seen

HERE = Path(__file__).parent
RELEASES = ["b1c795e", "893f73c"]
LATEST = HERE / RELEASES[-1]
# The latest release has every name of the earlier ones.
NAMES = {
    kind: set(names) for kind, names in json.loads((LATEST / "names.json").read_text()).items()
}
CONFIGS = ["laptop.toml", "one-24gb-gpu.toml", "shared-host.toml"]


@pytest.mark.parametrize("command", ["serve", "check", "bench", "eval", "plan", "audit"])
def test_a_command_has_its_flags(command):
    shown = NAMES[command] if command == "audit" else NAMES[command] | NAMES["serve"]
    assert shown - {*all_flags(COMMANDS[command].groups()), *HELP_FLAGS} == set()


def test_each_variable_stands_for_a_flag():
    environment = dict.fromkeys(NAMES["variables"], "1")
    understood = llama_server.variables(environment, all_flags(groups()))
    assert {variable for variable, _, _ in understood} == NAMES["variables"]


def test_the_builder_for_ray_takes_its_arguments():
    """The source is read, as importing it needs Ray."""
    module = ast.parse(Path(denoised.__file__).with_name("replicas.py").read_text())
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    assert [parameter.arg for parameter in functions["build"].args.args] == ["arguments"]


@pytest.mark.parametrize("form", AUDIT_FLAGS)
def test_a_server_has_its_routes_keys_and_metrics(serve, form):
    keys = LATEST / "api-keys.txt"
    server = serve("-t", 1, AUDIT_FLAGS[form], "--api-key-file", keys, model=TOY)
    server.http.headers["authorization"] = "Bearer first-key"
    seen = names_seen(server)
    seen[f"{form} audit"] = seen.pop("audit")
    lost = {kind: NAMES[kind] - seen[kind] for kind in seen.keys() & NAMES.keys()}
    assert {kind: names for kind, names in lost.items() if names} == {}


@pytest.mark.parametrize("form", AUDIT_FLAGS)
@pytest.mark.parametrize("release", RELEASES)
def test_an_audit_log_gives_the_report_that_it_gave(release, form):
    log = HERE / release / f"audit-{form}.jsonl"
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert {record["format_version"] for record in records} == {1}
    report = json.loads(run_command("audit", "--json", log).stdout)
    assert report["records"] == len(records)
    assert report["skipped_lines"] == {"damaged": 0, "other": 0}
    recorded = json.loads(log.with_suffix(".report.json").read_text())
    assert {key: report[key] for key in recorded} == recorded


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("release", RELEASES)
def test_every_key_of_a_config_file_takes_effect(release, name):
    path = HERE / release / name
    settings = parse(["serve", "--config", str(path)], {}).settings()
    given = settings.model_dump(mode="json", exclude_unset=True, exclude={"config"})
    assert given == tomllib.loads(path.read_text())


@pytest.mark.parametrize("release", RELEASES)
def test_a_key_file_admits_its_keys_and_labels_them(serve, release):
    server = serve("--api-key-file", HERE / release / "api-keys.txt")

    def ask(key):
        server.http.headers["authorization"] = f"Bearer {key}"
        return server.complete(max_tokens=1)

    assert "Ann's laptop" in server.closing_record(ask("first-key")).values()
    assert ask("second-key").status_code == 200
    assert ask("#").status_code == 401


def test_the_replies_that_eval_saved_are_all_read(tmp_path):
    path = tmp_path / "questions.replies.jsonl"
    path.write_text((LATEST / path.name).read_text())
    saved = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(saved) == 6
    assert [reply.model_dump() for reply in Journal(path).replies.values()] == saved
