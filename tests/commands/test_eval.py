import json
import signal
import subprocess

import pytest

from harness.server import COMMAND, environment, run_command, wait_until


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def results(tmp_path, *arguments):
    result = run_command("eval", *arguments, "--json", "out.json")
    assert result.returncode == 0, result.stderr
    return result, json.loads((tmp_path / "out.json").read_text())


def test_right_and_wrong_answers_are_counted_and_a_refused_prompt_is_left_out(tmp_path, starter):
    rows = ["What is the capital of France?,Paris", "What is the capital of France?,Oslo", "Hi,"]
    (tmp_path / "q.csv").write_text("\n".join(["prompt,expected", *rows, "a " * 9000 + ",a"]))
    flags = "--url", starter.url, "-n", 12, "--presets", "exact,fast", "--plot", "p.svg"
    result, found = results(tmp_path, *flags, "q.csv")
    for each in found["presets"]:
        assert (each["prompts"], each["graded"], each["accuracy"], each["lost"]) == (3, 2, 0.5, 0)
    assert found["refused_lines"] == [5] and "context_length_exceeded" in result.stderr
    assert "9% to 91%" in result.stdout and "Same as exact" in (tmp_path / "p.svg").read_text()


def test_a_model_file_shows_what_each_preset_changes(tmp_path, tiny_file, tiny):
    exact, fast = (
        tiny.chat("Hi", max_tokens=40, seed=0, preset=name).json() for name in ("exact", "fast")
    )
    chat = [{"role": "user", "content": "Hi"}]
    row = {"messages": chat, "expected": exact["choices"][0]["message"]["content"]}
    (tmp_path / "q.jsonl").write_text(json.dumps(row))
    _, found = results(tmp_path, "q.jsonl", "-m", tiny_file, "-n", 40, "--match", "equals")
    first, _, last = found["presets"]
    assert (first["accuracy"], first["agreement"], first["tokens_per_step"]) == (1, 1, 1)
    assert (last["accuracy"], last["agreement"], last["lost"], last["cut_off"]) == (0, 0, 1, 1)
    assert last["tokens_per_step"] == 40 / fast["usage"]["steps"]


def test_only_the_answer_is_graded_and_the_file_may_follow_any_flag(tmp_path, toy_file):
    (tmp_path / "q.csv").write_text("prompt,expected\nThink anyway.,Hm\nThink anyway.,Done\n")
    flags = "-m", toy_file, "--reasoning-format", "none", "--presets", "exact", "--keep", 4, "-fa"
    assert results(tmp_path, *flags, "q.csv")[1]["presets"][0]["accuracy"] == 0.5


def test_a_templates_name_is_not_taken_for_the_file(tmp_path):
    (line,) = run_command("eval", "--chat-template", "chatml", "q.csv").stderr.splitlines()
    assert "cannot read the prompts in q.csv" in line


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_is_resumed_but_other_options_start_anew(tmp_path, tiny, how):
    # So many prompts that the run cannot end before it is stopped.
    (tmp_path / "q.csv").write_text("prompt\n" + "".join(f"Say {i}\n" for i in range(5000)))
    saved = tmp_path / "q.replies.jsonl"
    arguments = ["q.csv", "--url", tiny.url, "-n", "4", "--presets", "exact"]
    with subprocess.Popen(
        [*COMMAND, "eval", *arguments], stdout=-1, stderr=-1, text=True, env=environment()
    ) as run:
        wait_until(lambda: saved.exists() and saved.read_text())
        run.send_signal(how)
        table, notes = run.communicate()
    assert run.returncode == 130 and "run the same command" in notes and "exact" in table
    done = saved.read_text()
    saved.write_text(done + '{"format_version":1,"key')
    count = len(done.splitlines())
    result, found = results(tmp_path, *arguments, "--limit", count + 2)
    assert f"replies reused: {count};" in result.stderr
    assert found["presets"][0]["prompts"] == len(saved.read_text().splitlines()) - 1 == count + 2
    assert "reused" not in results(tmp_path, *arguments, "--seed", 5, "--limit", 1)[0].stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--preset", "fast"], "--presets"),
        (["--match", "number"], "line 2: '1,5' is no plain number"),
        (["--json", "q.csv"], "reads q.csv"),
        (["--replies", "q.csv"], "something other than replies"),
        (["--expected-column", "label"], "no column 'label'"),
    ],
)
def test_a_mistake_is_named_before_a_model_is_loaded(tmp_path, flags, cause):
    (tmp_path / "q.csv").write_text(text := "prompt;answer\nHalf of 3?;1,5\n")
    (line,) = run_command("eval", "q.csv", *flags).stderr.splitlines()
    assert cause in line and (tmp_path / "q.csv").read_text() == text
