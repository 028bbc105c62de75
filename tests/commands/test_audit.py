"""`denoised audit`, on logs that we and llama-diffusion-http wrote."""

import gzip
import json
import re
import subprocess
import tracemalloc

import pytest

from denoised.cli.audit import tally
from denoised.cli.audit.records import Reader
from harness.cases import DATA
from harness.server import COMMAND, Server, run_command, wait_until

OLD = (DATA / "predecessor-summary.jsonl").read_text()
START, BEGIN, ADMITTED, COMPLETE, *_ = LINES = OLD.splitlines(keepends=True)


@pytest.fixture(scope="module", params=["--audit-summary", "--audit-full"])
def ours(request, tmp_path_factory, tiny_file):
    """Two replies, a refusal, a client that left, and one that was running at a crash."""
    with Server(tmp_path_factory.mktemp("log"), "-m", tiny_file, request.param) as server:
        server.complete(max_tokens=3)
        server.http.post(
            "/v1/completions",
            json={"prompt": "a", "max_tokens": 9},
            headers={"x-request-id": "mine"},
        )
        server.complete("a" * 5000)
        with server.endless_request() as left:
            pass
        server.closing_record(left)
        with server.endless_request():
            # Two threads write stderr and the file, so either may be behind.
            admitted = r'"request_memory_admitted".*"request_id":5.*\n'
            server.wait_for_log(admitted)
            wait_until(lambda: re.search(admitted, server.audit_path.read_text()))
            server.process.kill()
    return server


def digest(*names):
    reader, found = Reader(), tally.Tally()
    for record, _ in reader.read(list(map(str, names))):
        found.add(record)
    return found.result() | dict(reader.skipped)


def digest_of(folder, data):
    (path := folder / "log").write_bytes(data.encode() if isinstance(data, str) else data)
    return digest(path)


def test_our_log_and_our_stderr_tell_the_same(ours):
    found = json.loads(run_command("audit", ours.log_path, "--json").stdout)
    assert found["outcomes"] == {"length": 2, "refused": 1, "cancelled": 1, "open": 1}
    assert (found["refusals"], found["output_tokens"]) == ({"context_length_exceeded": 1}, 12)
    assert [each["request_id"] for each in found["open"]] == [5]
    slowest = max(each["timing_s"]["total"] for each in ours.records("generation_complete"))
    assert (
        found["slowest"][0]["latency_s"]
        == slowest
        == pytest.approx(found["latency_s"]["max"], 0.005)
    )
    assert found["peak_mib"]["host"] > 0 and found["skipped_lines"]["other"] > 0
    assert digest(ours.audit_path)["slowest"] == found["slowest"]
    page = (DATA.parents[1] / "docs" / "audit.md").read_text()
    assert not [key for key in found if f"`{key}`" not in page]


def test_growth_and_pauses_are_summed_up(serve, threads):
    """The memory holds two first contexts, but not one of them beside a grown one."""
    costs = "--model-memory-mb", 1, "--bytes-per-token", 4096, "--memory-limit-mb", 516
    server = serve(*costs, "--context-pool-size", 0)
    fields = {"max_tokens": 600, "diffusion_steps": 20}
    with server.engine_paused():
        replies = [threads.submit(server.complete, **fields) for _ in range(2)]
        server.wait_for_memory(active_requests=2)
    records = [server.closing_record(reply.result()) for reply in replies]
    server.closing_record(server.complete(max_tokens=1))
    paused = [record for record in records if record["pauses"]]
    seconds = [record["timing_s"]["paused"] for record in paused]

    found = digest(server.audit_path)
    memory = server.memory()
    assert (found["requests"], found["grown_requests"]) == (3, 2)
    assert found["paused_requests"] == len(paused) > 0
    assert found["context_growths"] == memory["context_growths"]
    assert found["pauses"] == memory["pauses"]
    assert found["total_paused_s"] == pytest.approx(sum(seconds))
    assert found["paused_s"]["p50"] == pytest.approx(min(seconds), 0.005)
    told = run_command("audit", server.audit_path).stdout
    assert "Requests whose context grew: 2." in told
    assert f"Requests paused for lack of memory: {len(paused)}." in told
    timeline = run_command("audit", server.audit_path, "--request", paused[0]["request_id"]).stdout
    assert f"context_growths=1, pauses={paused[0]['pauses']}, paused=" in timeline


def test_records_that_lack_growth_and_pauses_count_none():
    path = DATA / "predecessor-summary.jsonl"
    found = digest(path)
    assert (found["grown_requests"], found["paused_requests"], found["paused_s"]) == (0, 0, None)
    assert "paused" not in run_command("audit", path).stdout


def test_a_timeline_is_found_by_either_id(ours):
    by_name, by_number = (
        run_command("audit", "--request", each, ours.audit_path) for each in ("mine", 2)
    )
    assert by_name.stdout == by_number.stdout
    assert "pause" not in by_name.stdout
    assert [line.split()[1] for line in by_name.stdout.splitlines()[2:5]] == [
        "request_begin", "request_memory_admitted", "generation_complete",
    ]  # fmt: skip


@pytest.mark.parametrize("name", ["predecessor-summary.jsonl", "predecessor-full.jsonl.gz"])
def test_both_forms_of_the_predecessor(name):
    found = digest(DATA / name)
    assert found["outcomes"] == {"completed": 1, "refused": 1}
    assert found["refusals"] == {"allocated context is too small": 1}
    assert found["latency_s"]["p50"] == pytest.approx(0.68, 0.01)
    assert found["tokens_per_s"]["p50"] == pytest.approx(20.75, 0.01)
    assert (found["output_tokens"], found["peak_mib"]["requests"], found["damaged"]) == (14, 512, 0)


@pytest.mark.parametrize(
    "data",
    [
        OLD.encode("utf-8-sig"),
        OLD.replace("\n", "\r\n").encode("utf-16"),
        OLD.encode("utf-16-be"),
        gzip.compress(OLD.encode("utf-16")),
        gzip.compress(START.encode()) + gzip.compress(OLD.removeprefix(START).encode()),
        OLD.rstrip(),
        bytes(99) + OLD.encode(),
        "".join(f"web-1 | {{a}} [audit] {line}" for line in LINES),
    ],
    ids=range(8),
)
def test_however_it_was_saved(tmp_path, data):
    assert digest_of(tmp_path, data) == digest_of(tmp_path, OLD)


@pytest.mark.parametrize(
    ("data", "damaged", "other"),
    [
        (OLD + BEGIN[:40], 1, 0),
        (OLD + BEGIN[:3], 1, 0),
        (BEGIN[:40] + OLD, 1, 0),
        (OLD + COMPLETE.replace('"output":14', '"output":"many"'), 1, 0),
        (b"loading \xff\n[1]\n\n" + OLD.encode(), 0, 3),
        (gzip.compress(OLD.encode())[:-4], 1, 0),
    ],
    ids=range(6),
)
def test_skipped_lines_are_counted_and_cost_no_record(tmp_path, data, damaged, other):
    expected = digest_of(tmp_path, OLD) | {"damaged": damaged, "other": other}
    assert digest_of(tmp_path, data) == expected


def test_a_request_never_closed_only_if_its_server_has_started_again(tmp_path, ours):
    (later := tmp_path / "later").write_text(
        re.sub(r'"timestamp":"\d+', '"timestamp":"2999', START)
    )
    assert digest(ours.audit_path)["never_closed"] == []
    for found in (digest(ours.audit_path, later), digest(later, ours.audit_path)):
        assert ([each["request_id"] for each in found["never_closed"]], found["open"]) == ([5], [])


def test_an_id_that_comes_back_after_a_restart_is_another_request(tmp_path):
    later = re.sub(r'"timestamp":"\d+', '"timestamp":"2999', OLD)
    found = digest_of(tmp_path, START + BEGIN + ADMITTED + later)
    assert found["outcomes"] == {"completed": 1, "refused": 1, "never_closed": 1}
    told = run_command("audit", tmp_path / "log", "--request", 1).stdout
    assert (told.count("Request 1"), told.count("no closing record")) == (2, 1)


def test_rotated_files_may_be_named_in_any_order(tmp_path):
    (old := tmp_path / "log.1").write_text("".join(LINES[:3]))
    (new := tmp_path / "log").write_text("".join(LINES[3:]))
    assert digest(new, old) == digest_of(tmp_path, OLD)


def test_standard_input_and_since():
    def piped(*flags):
        command = [*COMMAND, "audit", "--json", *flags]
        done = subprocess.run(command, input=gzip.compress(OLD.encode()), capture_output=True)
        return done.returncode, json.loads(done.stdout)["outcomes"]

    assert piped("--since", "2026-12-25T06:10:05.2+01:00") == (0, {"refused": 1})
    assert piped("-", "--since", "2999-01-01") == (1, {})
    assert "--since: give a time like" in run_command("audit", "--since", "soon", "-").stderr
    assert "cannot read nowhere: No such file" in run_command("audit", "nowhere").stderr


def test_a_log_cannot_steer_the_terminal(tmp_path):
    (path := tmp_path / "log").write_text(OLD.replace("allocated", "\\u001b[2J"))
    told = run_command("audit", path).stdout
    assert "\\x1b[NJ" in told and "\x1b" not in told


def test_percentiles_and_memory_with_many_requests(tmp_path, monkeypatch):
    monkeypatch.setattr(tally, "_MOST_OPEN", 100)
    with (path := tmp_path / "log").open("w") as log:
        for number in range(1, 10_001):
            log.write(BEGIN.replace('"request_id":1', f'"request_id":{number + 1}'))
            log.write(COMPLETE.replace("0.684237853", str(number / 1000)))
    tracemalloc.start()
    found, peak = digest(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["latency_s"] == {"p50": 5, "p90": 9, "p99": 9.9, "max": 10}
    assert found["outcomes"] == {"completed": 10_000, "never_closed": 9900, "open": 100}
    assert peak < path.stat().st_size / 10


def test_a_record_in_both_the_file_and_stderr_counts_once(serve):
    server = serve()
    server.complete(max_tokens=1)
    server.stop()
    found = json.loads(run_command("audit", "--json", server.audit_path, server.log_path).stdout)
    assert (found["records"], found["requests"], found["server_starts"]) == (4, 1, 1)
