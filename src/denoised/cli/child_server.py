"""The `denoised` command, which stops when its standard input is closed.

A command that is killed cannot stop its own server, but the system closes its end of the pipe.
"""

import os
import signal
import sys
import threading

from denoised.cli.main import main


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    sys.exit(main())
