"""What users saw of a release, and what they stored with it, still holds. More may be added."""

import copy
import json
import re
from pathlib import Path

import pytest

from harness.server import run_command
from tests.compatibility import observe

ROOT = Path(__file__).parents[2]
RELEASE = Path(__file__).with_name("b1c795e")
RECORDED = json.loads((RELEASE / "observed.json").read_text())


def lost(recorded, found, path=""):
    """What the release had that is now missing or different. A list of names may grow."""
    if isinstance(recorded, dict) and isinstance(found, dict):
        parts = (lost(each, found.get(key), f"{path}/{key}") for key, each in recorded.items())
        return [line for part in parts for line in part]
    if isinstance(recorded, list) and isinstance(found, list):
        return [f"{path} lacks {each}" for each in recorded if each not in found]
    return [] if recorded == found else [f"{path} was {recorded!r}, and is {found!r}"]


def by_index(text):
    """Parses a reply or a chunk, with its choices as a mapping that `lost` looks into."""
    payload = json.loads(text or "{}")
    return payload | {"choices": dict(enumerate(payload.get("choices", [])))}


def without_new_keys(exchange):
    status, kind, body = json.loads(exchange)
    return json.dumps([status, kind, re.sub(r'"preset":"\w+",|,"models":\[.*?\]', "", body)])


def test_the_comparison_allows_more_and_nothing_else():
    assert lost({"a": [1], "b": 2}, {"a": [0, 1], "b": 2, "c": 3}) == []
    assert len(lost({"a": [1], "b": {"c": 2}, "d": 3}, {"a": [], "b": {"c": 1}})) == 3


def test_flags_variables_and_the_builder():
    assert lost(RECORDED["flags"], observe.of_the_command_line()) == []
    assert set(RECORDED["variables"]) <= observe.variables_in(
        (ROOT / "docs/options.md").read_text()
    )
    assert observe.of_the_builder() == RECORDED["builder"]


@pytest.mark.parametrize(("form", "flags"), [("summary", []), ("full", ["--audit-full"])])
def test_routes_bytes_keys_and_metrics(tmp_path, form, flags):
    recorded, found = copy.deepcopy(RECORDED[form]), observe.of_the_api(tmp_path, *flags)
    for exchanges in filter(None, (each.get("exchanges") for each in (recorded, found))):
        for name, exchange in exchanges.items():
            exchanges[name] = without_new_keys(exchange)
        for name in ("fim", "plain stream"):  # these have gained more, so we compare them by key
            status, kind, body = json.loads(exchanges[name])
            frames = [
                by_index(each) for each in body.removesuffix("data: [DONE]\n\n").split("data: ")
            ]
            exchanges[name] = {"head": f"{status} {kind} {len(frames)}", **dict(enumerate(frames))}
    assert lost(recorded, found) == []


@pytest.mark.parametrize("family", ["llada", "llada-moe", "dream", "rnd1", "diffusion-gemma"])
def test_seeded_replies(tmp_path, family):
    # In the release, every preset of a canvas model was what `exact` is.
    flags = ["--preset", "exact"] if family == "diffusion-gemma" else []
    flags += ["--cpu-kernels", "ggml"]  # ours round differently
    found = observe.of_a_model(tmp_path, observe.model_file(tmp_path, family), *flags)
    assert RECORDED[family]["replies"] and lost(RECORDED[family], found) == []


@pytest.mark.parametrize("form", ["summary", "full"])
def test_its_audit_logs_open_whole(form):
    found = json.loads(run_command("audit", "--json", RELEASE / f"audit-{form}.jsonl").stdout)
    assert found["skipped_lines"] == {"damaged": 0, "other": 0}
    assert lost(RECORDED[f"{form} digest"], found) == []


@pytest.mark.parametrize("name", RECORDED["configs"])
def test_its_config_files_open_whole(name):
    assert observe.settings_of(["--config", RELEASE / name]) == RECORDED["configs"][name]
