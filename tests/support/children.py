"""Makes a server's next child processes misbehave, before they run any code of ours."""

import os

ENGINE, WORKER = "--multiprocessing-fork", "denoised.grammar.composing"

_HOOK = """
import os, pathlib, signal, sys, time
script = pathlib.Path(__file__).with_name(sys.orig_argv[-1].strip("-").replace("/", "")[:99])
if script.is_file():
    exec(script.read_text())
"""


class Children:
    def __init__(self, folder):
        self._folder = folder
        (folder / "sitecustomize.py").write_text(_HOOK)
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        self.env = {"PYTHONPATH": os.pathsep.join(paths)}

    def begin_with(self, kind, code):
        (self._folder / kind.strip("-")).write_text(code)
