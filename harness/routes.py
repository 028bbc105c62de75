"""The generating routes of the built-in dialects."""

from denoised.api.app import DIALECTS
from denoised.api.dialects.dialect import GeneratingRoute

GENERATING_ROUTES = {
    path: route
    for dialect in DIALECTS
    for route in dialect.routes
    if isinstance(route, GeneratingRoute)
    for path in route.paths
}
