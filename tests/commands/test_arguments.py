"""The command line itself: its help, its mistakes, and what it passes on."""

import re
import subprocess
import sys

import pytest

import denoised
from denoised.cli.commands import COMMANDS
from denoised.cli.help import COMMON_OPTIONS
from denoised.cli.main import parse
from denoised.errors import UsageError
from denoised.settings.flags import all_flags, flag


def shown(capsys, *arguments):
    with pytest.raises(SystemExit) as exited:
        parse(list(arguments), {})
    assert exited.value.code == 0
    return capsys.readouterr().out


def flags_in(help_text):
    listed = re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE)
    return set(re.findall(r"(?:^|, )(--?[\w-]+)", ", ".join(listed)))


def test_help_is_short_and_says_where_the_rest_is(capsys):
    text = shown(capsys, "serve", "--help")
    assert {flag(name) for name in COMMON_OPTIONS} <= flags_in(text)
    assert "--canvas-steps" not in text
    assert len(text.splitlines()) < 120
    assert "denoised serve --help-all" in text


@pytest.mark.parametrize("name", COMMANDS)
def test_help_all_has_every_flag(capsys, name):
    assert set(all_flags(COMMANDS[name].groups())) <= flags_in(shown(capsys, name, "--help-all"))


@pytest.mark.parametrize(
    ("name", "own_flag"),
    [
        ("bench", "--concurrency"),
        ("eval", "--match"),
        ("plan", "--gpu-memory"),
        ("pull", "--update"),
        ("audit", "--since"),
    ],
)
def test_help_has_a_commands_own_flags(capsys, name, own_flag):
    assert own_flag in flags_in(shown(capsys, name, "-h"))


def test_the_top_level_lists_the_commands_and_tells_the_version(capsys):
    text = shown(capsys, "--help")
    assert all(name in text for name in COMMANDS)
    assert shown(capsys, "--version") == f"denoised {denoised.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        ("serve --zzz", "unknown flag --zzz; see denoised serve --help-all"),
        ("bench --zzz", "see denoised bench --help-all"),
        ("audit -v", "unknown flag -v; see denoised audit --help-all"),
        ("serve --canvas-steps", "expected one argument; see denoised serve --help-all"),
        ("bench --concurency 2", "did you mean --concurrency?"),
        ("eval a.csv b.csv", "unexpected argument 'b.csv'; name a model with -m or -hf"),
        ("serve llada dream", "unexpected argument 'dream'; name a model with -m or -hf"),
        ("serve -m a.gguf llada", "unexpected argument 'llada'; name a model with -m or -hf"),
        ("sreve", "; see denoised --help"),
        ("", "required: command; see denoised --help"),
    ],
)
def test_a_mistake_points_to_the_right_help(arguments, ending):
    with pytest.raises(UsageError, match=f"{re.escape(ending)}$"):
        parse(arguments.split(), {})


@pytest.mark.parametrize("command", ["serve", "pull", "plan", "check", "bench"])
@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("nemotron", "-hf"),
        ("llada:Q8_0", "-hf"),
        ("org/Repo-1.5-GGUF:x.gguf", "-hf"),
        ("model.GGUF", "-m"),
        ("models/model.gguf", "-m"),
        ("./llada", "-m"),
        ("/models/blob", "-m"),
        (r"C:\models\blob", "-m"),
        ("tests/conftest.py", "-m"),  # it exists
    ],
)
def test_a_model_is_named_without_a_flag(command, name, flag):
    named = parse([command, "--raw", name, "-np", "2"], {"DENOISED_MODEL": "other.gguf"})
    assert named.settings() == parse([flag, name, "--raw", "-np", "2"], {}).settings()


def test_files_may_stand_between_flags():
    invocation = parse(["audit", "a", "--json", "-", "--request", "7", "b", "--", "-c"], {})
    assert invocation.files == ["a", "-", "b", "-c"]
    assert invocation.flags == {"print_json": True, "request": "7"}


def test_a_commands_own_server_gets_the_same_settings_and_none_of_its_own_flags():
    flags = "-m m.gguf -n -1 --no-audit --chat-template --raw -dev A -dev B --chat-template chatml"
    invocation = parse(["eval", "q.csv", "--limit", "3", *flags.split()], {})
    passed_on = parse(["serve", *invocation.server_arguments()], {})
    assert passed_on.settings() == parse(flags.split(), {}).settings()


def test_reading_a_command_line_runs_no_git_and_imports_nothing_slow():
    program = """
import sys
started = []
sys.addaudithook(lambda event, what: event == "subprocess.Popen" and started.append(what))
from denoised.cli.main import parse
parse(["bench", "-m", "m.gguf"], {}).settings()
print(started, [name for name in ("fastapi", "httpx", "llama_cpp") if name in sys.modules])
"""
    told = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert told.stdout == "[] []\n", told.stderr
