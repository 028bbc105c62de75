"""`python -m denoised.install`"""

import argparse
import os
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from denoised.install.builds import builds_for
from denoised.install.llama import install_llama
from denoised.install.machine import this_machine
from denoised.install.pip import InstallFailed, Pip, say

_MAKERS_WHEELS = "https://abetlen.github.io/llama-cpp-python/whl"


def main() -> int:
    arguments = _parser().parse_args()
    builds = builds_for(this_machine(), os.environ.get("CMAKE_ARGS", ""))
    if arguments.dry_run:
        print(*builds, sep="\n")
        return 0
    log = Path(sysconfig.get_path("data")) / "denoised-install.log"
    extras = f"[{','.join(arguments.extras)}]" if arguments.extras else ""
    try:
        pip = Pip(log)
        install_llama(pip, builds, arguments.wheels)
        # Only the installed copy has this very version, so pip takes just its dependencies.
        pip.install(f"denoised{extras}=={metadata.version('denoised')}")
    except InstallFailed as failure:
        say(f"The installation failed: {failure}. Then run this again; {log} has pip's output.")
        return 1
    except OSError as error:
        say(
            f"The installation failed: {error}. It needs a virtual environment that you can "
            "write to, and room both there and in the temporary folder."
        )
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m denoised.install",
        description="Installs llama.cpp for this machine's GPU, and denoised's other dependencies.",
    )
    parser.add_argument("extras", nargs="*", metavar="EXTRA", help="such as plot or ray")
    parser.add_argument("--dry-run", action="store_true", help="list the builds that it would try")
    parser.add_argument(
        "--wheels",
        default=_MAKERS_WHEELS,
        metavar="URL",
        help="a mirror of llama-cpp-python's index of wheels",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
