"""Makes a server's next child processes misbehave, before they run any code of ours."""

import os

# The last word of the command line of each kind of child.
ENGINE = "--multiprocessing-fork"
WORKER = "denoised.grammar.composing"

_HOOK = """
import os, pathlib, signal, sys, time
script = pathlib.Path(__file__).with_name(sys.orig_argv[-1].strip("-").replace("/", "")[:99])
if script.is_file():
    exec(script.read_text())
"""


class Children:
    """Give a server `env` to reach all its children.

    `prelude` does not reach its first engine, but lets the server be forked, which is quicker.
    """

    def __init__(self, folder):
        self._folder = folder
        (folder / "sitecustomize.py").write_text(_HOOK)
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        self.env = {"PYTHONPATH": os.pathsep.join(paths)}
        self.prelude = f"import os; os.environ.update({self.env!r})"

    def begin_with(self, kind, code):
        (self._folder / kind.strip("-")).write_text(code)

    def hold(self, kind, then=""):
        """Makes the next children wait until `release`, and then run that code."""
        self.begin_with(
            kind, f"while not script.with_name('go').exists(): time.sleep(0.02)\n{then}"
        )

    def release(self):
        (self._folder / "go").touch()
