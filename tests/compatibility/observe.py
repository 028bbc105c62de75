"""Everything that a user of a release can see, gathered as JSON.

To record a release, run this with its source first on the path:
    PYTHONPATH=RELEASE/src .venv/bin/python -m tests.compatibility.observe RELEASE FOLDER
"""

import inspect
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from denoised.cli.main import parse
from harness.cases import CASES, DATA
from harness.ggufs.tiny import write_masked
from harness.server import Server, run_command
from tests.support.recorded import RANDOM_CANVAS

TOY = DATA / "toy-canvas.gguf"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
RAW = {"prompt": "<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"}
TOOL = CASES["call"]["request"]["tools"][0]["function"]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
EXCHANGES = {
    "chat": ("/v1/chat/completions", HI),
    "chat stream": ("/v1/chat/completions", CASES["canvases"]["request"] | STREAM),
    "thought and call": ("/v1/chat/completions", CASES["thought-and-call"]["request"]),
    "call stream": ("/v1/chat/completions", CASES["thought-and-call"]["request"] | STREAM),
    "stop": ("/v1/chat/completions", HI | {"stop": "there", "n": 2}),
    "completion": ("/v1/completions", RAW | {"echo": True}),
    "completion stream": ("/v1/completions", RAW | STREAM),
    "fim": ("/v1/fim/completions", RAW),
    "plain stream": ("/completion", RAW | {"stream": True, "n_predict": 5}),
    "response": ("/v1/responses", {"input": "Hi"}),
    "response stream": (
        "/v1/responses",
        {"input": "Tide in Brest?", "tools": [TOOL | {"type": "function"}], "stream": True},
    ),
    "tokenize": ("/tokenize", {"content": "Hi é", "with_pieces": True}),
    "detokenize": ("/detokenize", {"tokens": [70, 71]}),
    "template": ("/apply-template", CASES["result"]["request"]),
    "invalid": ("/v1/chat/completions", HI | {"temperature": -1}),
    "too long": ("/v1/completions", RAW | {"n_ctx": 8, "max_tokens": 8}),
}
# Few steps, so that no near tie lets another processor's rounding change a reply.
SEEDED = {
    "greedy": {"temperature": 0},
    "drawn": {"temperature": 1.5},
    "filtered": {"temperature": 1.5, "top_k": 5, "top_p": 0.9},
    "penalised": {"temperature": 1, "presence_penalty": 2, "logit_bias": {"70": 3}},
    "exact": {"preset": "exact", "temperature": 1.5},
    "pattern": {"regex": "[a-f]{6}", "temperature": 1.5},
}
_VARYING = [
    (r'"(created|created_at|completed_at)": ?\d+', r'"\1":0'),
    (r'"((chat)?cmpl-|call_|resp_|msg_|fc_|rs_)[0-9A-Za-z]{16,}"', r'"\1ID"'),
]


def steady(text):
    for pattern, replacement in _VARYING:
        text = re.sub(pattern, replacement, text)
    return text


def keys_of(value, prefix=""):
    """The paths of all keys, however deep."""
    if isinstance(value, list):
        return {key for each in value for key in keys_of(each, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = {name: f"{prefix}{name}" for name in value}
    return {*paths.values()}.union(*(keys_of(value[n], f"{path}.") for n, path in paths.items()))


def of_the_command_line():
    found = {}
    for command in ("serve", "check", "bench", "plan", "audit"):
        listed = re.findall(r"^  (-.*?)(?:  |$)", run_command(command, "--help").stdout, re.M)
        found[command] = sorted(re.findall(r"(?:^|, )(--?[\w-]+)", ", ".join(listed)))
    return found


def of_the_api(folder, *flags):
    """A server's exchanges and readings. It leaves an audit log in the folder."""
    with Server(folder, "-m", TOY, "-t", 1, *flags) as server:
        exchanges = {}
        for name, (route, body) in EXCHANGES.items():
            reply = server.http.post(route, json=body | {"seed": 1, "cache_prompt": False})
            exchanges[name] = [reply.status_code, reply.headers["content-type"], steady(reply.text)]
        paths = server.http.get("/openapi.json").json()["paths"]
        metrics = re.findall(r"^([\w:]+)(?:\{(.*)\})? ", server.http.get("/metrics").text, re.M)
        found = {
            "exchanges": {name: json.dumps(each) for name, each in exchanges.items()},
            "routes": sorted(f"{method} {path}" for path in paths for method in paths[path]),
            "models": sorted(keys_of(server.http.get("/v1/models").json())),
            "memory": sorted(keys_of(server.memory())),
            "metrics": sorted(
                {f"{n} {re.findall(r'(?:^|,)([a-z_]+)=', tags)}" for n, tags in metrics}
            ),
        }
    audit = {key for each in server.records() for key in keys_of(each, f"{each['event']}: ")}
    return found | {"audit": sorted(audit)}


def of_a_model(folder, path, *flags):
    """Its seeded replies."""
    with Server(folder, "-m", path, "-t", 1, "-np", 2, *flags) as server:
        short = {"seed": 7, "max_tokens": 6, "diffusion_steps": 3, "canvas_steps": 2}
        replies = {name: server.complete(**short, **each).json() for name, each in SEEDED.items()}
    return {"replies": {name: reply["choices"][0]["text"] for name, reply in replies.items()}}


def model_file(folder, family):
    if family == "diffusion-gemma":
        return RANDOM_CANVAS
    keys = {f"{family}.context_length": 16384}
    return write_masked(folder / f"{family}.gguf", family, keys=keys)


def settings_of(arguments):
    """Those that were given, as JSON."""
    _, settings = parse(["serve", *map(str, arguments)], {})
    return settings.model_dump(mode="json", exclude_unset=True, exclude={"config"})


def of_the_builder():
    """Read from the source, as importing it needs Ray."""
    source = Path(inspect.getfile(parse)).parents[1] / "replicas.py"
    return re.search(r"^def (build\(\w+)", source.read_text(), re.M)[1]


def record(release, target):
    def fresh():
        return Path(tempfile.mkdtemp(dir=scratch))

    with tempfile.TemporaryDirectory() as scratch:
        found = {"flags": of_the_command_line(), "builder": of_the_builder()}
        for form, flags in (("summary", []), ("full", ["--audit-full"])):
            found[form] = of_the_api(folder := fresh(), *flags)
            text = (folder / "audit.jsonl").read_text().replace(str(DATA), "/models")
            (log := target / f"audit-{form}.jsonl").write_text(text)
            found[f"{form} digest"] = json.loads(run_command("audit", "--json", log).stdout)
        found["full"] = {"audit": found["full"]["audit"]}
        for family in ("llada", "llada-moe", "dream", "rnd1", "diffusion-gemma"):
            path = model_file(fresh(), family)
            found[family], other = (of_a_model(fresh(), path, "-fa", fa) for fa in ("auto", "off"))
            replies = found[family]["replies"].items()  # keep those that rounding does not change
            found[family]["replies"] = {
                n: text for n, text in replies if other["replies"][n] == text
            }
    found["configs"] = {
        config.name: settings_of(["--config", shutil.copy(config, target)])
        for config in sorted(release.glob("configs/*.toml"))
    }
    found["variables"] = sorted(variables_in((release / "docs/options.md").read_text()))
    (target / "observed.json").write_text(json.dumps(found, indent=1) + "\n")


def variables_in(page):
    """A test holds this page to the code."""
    return set(re.findall(r"`(LLAMA_\w+)`", page))


if __name__ == "__main__":
    record(*map(Path, sys.argv[1:]))
