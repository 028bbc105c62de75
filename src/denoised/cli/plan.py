"""`denoised plan`"""

import json
import tempfile
from pathlib import Path

from denoised.fetch.locate import locate
from denoised.planning import report
from denoised.planning.planner import Planner
from denoised.settings import Settings
from denoised.settings.plan import PlanOptions
from denoised.telemetry.logs import configure_logs, stderr


def plan(options: PlanOptions, settings: Settings) -> int:
    """Returns 1 if the model does not fit."""
    configure_logs(settings.log_level)
    try:
        with tempfile.TemporaryDirectory() as folder:
            planner = Planner(locate(settings, headers_into=Path(folder)), options)
            found = planner.plan(settings)
            advice = [] if found.at_once else planner.remedies(settings)
            facts = report.facts(planner.model, found, advice)
    finally:
        stderr().flush()
    print(json.dumps(facts, indent=2) if options.print_json else report.text(facts))
    return 0 if found.at_once else 1
