"""The coding agents: how each is started, and the calls with which it reads and writes a file."""

from collections.abc import Callable
from dataclasses import dataclass, replace

Call = tuple[str, dict[str, str]]  # a tool's name, and its arguments


@dataclass(frozen=True, kw_only=True)
class Agent:
    heading: str  # of its set-up in docs/clients.md
    package: str
    command: list[str]  # the task is its last argument
    read: Callable[[str], Call]
    write: Callable[[str, str], Call]
    view: Callable[[str], Call] | None = None  # for a picture, if `read` is not
    search: Call | None = None  # for a deferred tool
    cannot: tuple[str, ...] = ()  # the checks that it has no means for


def _patch(path: str, text: str) -> Call:
    added = "".join(f"+{line}\n" for line in text.splitlines())
    return "apply_patch", {"input": f"*** Begin Patch\n*** Add File: {path}\n{added}*** End Patch"}


_CODEX = Agent(
    heading="Codex CLI",
    package="@openai/codex",
    command=[
        *("codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"),
        *("-c", "analytics.enabled=false"),
    ],
    read=lambda path: ("exec_command", {"cmd": f"cat {path}"}),
    write=lambda path, text: ("exec_command", {"cmd": f"cat > {path} <<'END'\n{text}END"}),
    view=lambda path: ("view_image", {"path": path}),
)

AGENTS = {
    "claude": Agent(
        heading="Claude Code",
        package="@anthropic-ai/claude-code",
        command=["claude", "--permission-mode", "acceptEdits", "--print"],
        read=lambda path: ("Read", {"file_path": path}),
        write=lambda path, text: ("Write", {"file_path": path, "content": text}),
        search=("ToolSearch", {"query": "select:NotebookEdit"}),
    ),
    "codex": _CODEX,
    # Under the name of a model that it knows, Codex has other tools.
    "codex-gpt": replace(
        _CODEX,
        command=[*_CODEX.command, "--model", "gpt-5.5"],
        write=_patch,
        search=("tool_search", {"query": "spawn agent"}),
    ),
    "opencode": Agent(
        heading="opencode",
        package="opencode-ai",
        command=["opencode", "run"],
        read=lambda path: ("read", {"filePath": path}),
        write=lambda path, text: ("write", {"filePath": path, "content": text}),
    ),
    "continue": Agent(
        heading="Continue",
        package="@continuedev/cli",
        command=["cn", "--allow", "Write", "--print"],
        read=lambda path: ("Read", {"filepath": path}),
        write=lambda path, text: ("Write", {"filepath": path, "content": text}),
        # It sends no thought back, and reads a picture's bytes as text.
        cannot=("its thinking is kept across calls", "a picture"),
    ),
}
