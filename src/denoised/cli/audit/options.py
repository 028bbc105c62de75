"""The options of `denoised audit`."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator

from denoised.settings.option import Also, Options

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _moment(text: Any) -> datetime:
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip()):
            return datetime.now(UTC) - timedelta(seconds=float(ago[1]) * _SECONDS[ago[2]])
        moment = datetime.fromisoformat(text.strip())
    except (ValueError, OverflowError):
        raise ValueError(
            "Give a time like 2026-12-24T18:00, or an age like 90m, 2h or 7d"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


class AuditOptions(Options):
    """The digest"""

    since: Annotated[datetime | None, Also(metavar="TIME"), BeforeValidator(_moment)] = None
    """Leave out earlier records: an age such as 2h, or a time such as 2026-12-24T18:00, which is
    UTC unless it says otherwise."""
    request: Annotated[str | None, Also(metavar="ID")] = None
    """Show the timeline of this request, by its `request_id` or its `x-request-id`."""
    print_json: Annotated[bool, Also("--json", only=True)] = False
    """Print JSON."""
