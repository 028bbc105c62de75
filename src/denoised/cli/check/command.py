"""`denoised check`"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from denoised.cli.check import report
from denoised.errors import RequestError, StartupError
from denoised.fetch.locate import locate
from denoised.models.loading import gpus_in_use
from denoised.settings import Settings
from denoised.telemetry.logs import configure_logs, stderr


def check(settings: Settings) -> int:
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    # In a process of its own, so that we can still give advice if ggml aborts.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        try:
            return 0 if child.submit(_run, settings).result() else 1
        except BrokenProcessPool:
            raise StartupError("the check crashed; try -fa off, then -ngl 0") from None
        except RequestError as error:
            raise StartupError(f"{error}; try a lower -ngl, or --cpu-moe") from None


def _run(settings: Settings) -> bool:
    configure_logs(settings.log_level)
    try:
        gpus_in_use(settings)  # a wrong choice of devices must not cost a download
        return report.check(locate(settings), settings)
    finally:
        stderr().flush()
