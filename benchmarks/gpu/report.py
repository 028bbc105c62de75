"""Times a step of DiffusionGemma, runs the GPU tests and the benchmarks, and writes one report."""

import argparse
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu.serving import MODELS, Benchmarks, Row
from benchmarks.gpu.step import time_step
from denoised import __version__
from denoised.host import cpus
from denoised.host.footprint import MIB
from denoised.runtime.devices import choose_gpus
from denoised.telemetry.logs import configure_logs
from harness.ggufs import published

PARTS = ["step", "tests", "speed", "prefill", "offloading", "long_prompts"]


def run_tests(folder: Path) -> Iterator[Row]:
    """The GPU tests. Errors are the largest of any case, as a share of the logits' spread."""
    results = folder / "results.xml"
    script = Path(__file__).parents[2] / "scripts/gpu/test"
    status = subprocess.run([script, "--junitxml", results]).returncode
    by_test = defaultdict(list)
    for case in ElementTree.parse(results).iter("testcase"):
        by_test[case.attrib["name"].partition("[")[0]].append(case)
    yield "Test", "Passed", "Median row", "Worst step"
    for name, cases in by_test.items():
        title = name.removeprefix("test_").replace("_", " ")
        share = f"{len(list(filter(_passed, cases)))} of {len(cases)}"
        yield title, share, _largest(cases, "median row"), _largest(cases, "worst step")
    if status:
        raise RuntimeError("a test failed")


def _passed(case: ElementTree.Element) -> bool:
    return case.find("failure") is None and case.find("error") is None


def _largest(cases: list[ElementTree.Element], name: str) -> str:
    """Returns the largest value that the cases recorded under this name."""
    recorded = [element.attrib for case in cases for element in case.iter("property")]
    return max((entry["value"] for entry in recorded if entry["name"] == name), default="")


def markdown(rows: Iterable[Row]) -> Iterator[str]:
    for index, row in enumerate(rows):
        yield f"| {' | '.join(map(str, row))} |"
        if not index:
            yield "|---" * len(row) + "|"


def write_report(path: Path, parts: Sequence[str], models: Path, folder: Path) -> bool:
    """Each line is saved as it comes, and a part that fails does not stop the others."""

    def say(line: str) -> None:
        print(line, flush=True)
        with path.open("a") as file:
            print(line, file=file)

    gpus = choose_gpus([], [])
    if not gpus:
        sys.exit("This build has no GPU to use.")
    card = gpus[0].reading()
    path.write_text("")
    say(f"# denoised {__version__} on {card.description} ({card.total // MIB} MiB)\n")
    say(f"{time.strftime('%Y-%m-%d')}; {gpus[0].library}; {cpus.usable_cores()} cores;")
    say(f"llama-cpp-python {version('llama-cpp-python')}; Python {platform.python_version()}.")

    def section(name: str, method: str | None, rows: Iterator[Row]) -> bool:
        say(f"\n## {name.replace('_', ' ').capitalize()}\n\n{' '.join(str(method).split())}\n")
        try:
            for line in markdown(rows):
                say(line)
        except Exception:
            say(f"\nFAILED:\n\n```\n{traceback.format_exc()}```")
            return False
        return True

    passed = []
    if "step" in parts:  # before anything else keeps the machine busy
        sparse_file = published.model_file(published.GEMMA, folder, sparse=True)
        passed.append(section("step", time_step.__doc__, time_step(sparse_file, gpus[0])))
    served = [name for name in parts if name not in ("step", "tests")]
    with ThreadPoolExecutor() as writers:  # the models are written while the tests run
        files = writers.map(partial(published.model_file, folder=models), MODELS if served else [])
        if "tests" in parts:
            passed.append(section("tests", run_tests.__doc__, run_tests(folder)))
        list(files)
    benchmarks = Benchmarks(gpus[0], models, folder)
    for name in served:
        benchmark = getattr(benchmarks, name)
        passed.append(section(name, benchmark.__doc__, benchmark()))
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu/report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", type=Path, help="keep the 31 GB of random weights here")
    arguments = parser.parse_args()
    configure_logs("warning")
    with tempfile.TemporaryDirectory() as name:
        models = (arguments.models or Path(name)).resolve()
        models.mkdir(parents=True, exist_ok=True)
        return not write_report(arguments.output, arguments.only, models, Path(name))


if __name__ == "__main__":
    sys.exit(main())
