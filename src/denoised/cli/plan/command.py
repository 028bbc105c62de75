"""`denoised plan`"""

import json
import tempfile
from pathlib import Path

from denoised.cli.plan import report
from denoised.cli.plan.options import PlanOptions
from denoised.cli.plan.planner import Planner
from denoised.fetch.locate import locate
from denoised.settings import Settings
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
