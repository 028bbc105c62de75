"""The server's own routes, for probes and operators: health, metrics and memory."""

import psutil
from starlette.responses import Response

from denoised.api.dialects.dialect import Dialect, PlainRoute
from denoised.api.schemas import Json, object_schema
from denoised.serving.service import Service
from denoised.settings import Settings
from denoised.telemetry.metrics import CONTENT_TYPE

_STATUS = object_schema(status="string")


def monitoring(settings: Settings) -> Dialect:
    routes = [
        PlainRoute(
            paths=["/health", "/v1/health"],
            summary="Whether requests can be served",
            reply=_STATUS,
            answer=_health,
            needs_key=False,
            is_quiet=True,
        ),
        PlainRoute(
            paths=["/livez"],
            summary="That the process lives",
            reply=_STATUS,
            answer=_liveness,
            needs_key=False,
            is_quiet=True,
        ),
        PlainRoute(
            paths=["/metrics"],
            summary="Prometheus metrics",
            reply={"type": "string"},
            media_type="text/plain",
            answer=_metrics,
            needs_key=not settings.public_metrics,
            is_quiet=True,
        ),
        PlainRoute(
            paths=["/memory"],
            summary="Reserved and free memory",
            reply=object_schema(status="string", devices="array"),
            answer=Service.memory,
            is_quiet=True,
        ),
    ]
    return Dialect(routes=routes)


def _health(service: Service) -> Json:
    if problem := service.unhealthy():
        raise problem
    return {"status": "ok"}


def _liveness(service: Service) -> Json:
    return {"status": "ok"}


def _metrics(service: Service) -> Response:
    response = Response(service.metrics(), media_type=CONTENT_TYPE)
    # llama-server's header. Its readers look for this letter case, which `headers` would not keep.
    started = b"%d" % psutil.Process().create_time()
    response.raw_headers.append((b"Process-Start-Time-Unix", started))
    return response
