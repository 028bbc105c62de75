"""`denoised pull`: fetches a model without serving it, for images and init containers."""

import signal

from denoised.cli.options import PullOptions
from denoised.fetch.locate import locate, with_projector
from denoised.fetch.options import FetchOptions
from denoised.models.description import describe
from denoised.settings import Settings
from denoised.telemetry.logs import configure_logs, stderr


def pull(options: PullOptions, settings: Settings) -> int:
    # A container's first process ignores SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    configure_logs(settings.log_level)
    try:
        fetching = FetchOptions(update=options.update)
        path = locate(settings, fetching)
        # A file that cannot be served fails here, and not at the first start.
        model = describe(path)
        with_projector(settings, model, fetching)
    finally:
        stderr().flush()
    print(path)
    return 0
