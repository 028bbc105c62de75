"""Runs lm-evaluation-harness on the served starter, and on its base model under transformers.

The task is multiple choice: each short fact, with three other facts' answers beside its own.
Usage: .venv/bin/python -m scripts.check_harness PATH/TO/lm_eval   (from "lm_eval[api,hf]")
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from denoised.fetch import smol
from denoised.fetch.starter import ADAPTER, base_folder
from harness.server import Server
from recipes.starter.held_out import FACTS


def write_task(folder: Path) -> None:
    rng, answers, rows = random.Random(0), [each[0] for each in FACTS.values()], []
    for question, answer in zip(FACTS, answers, strict=True):
        choices = sorted([answer, *rng.sample([a for a in answers if a != answer], 3)])
        rows.append({"question": question, "choices": choices, "label": choices.index(answer)})
    (folder / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "facts.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "facts.yaml").write_text(json.dumps(task))


def scores(harness: str, folder: Path, model: str, arguments: str) -> tuple[np.ndarray, int]:
    """Returns the log-likelihood of each choice, and how many questions are answered rightly."""
    out = Path(tempfile.mkdtemp(dir=folder))
    command = [harness, "--model", model, "--model_args", arguments, "--tasks", "facts"]
    command += ["--include_path", str(folder), "--output_path", str(out), "--log_samples"]
    subprocess.run([*command, "--batch_size", "4", "--device", "cpu"], check=True)
    (samples,) = out.rglob("samples_*.jsonl")
    rows = list(map(json.loads, samples.read_text().splitlines()))
    found = [[float(each[0]) for each in row["filtered_resps"]] for row in rows]
    return np.array(found), int(sum(row["acc"] for row in rows))


def main(harness: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name))
        theirs, right = scores(harness, folder, "hf", f"pretrained={smol.BASE_MODEL},dtype=float32")
        lines = [f"transformers: {right} of {len(theirs)} right"]
        for quant in ("F32", "Q8_0"):
            smol.write_speculating(path := folder / f"{quant}.gguf", base_folder(), ADAPTER, quant)
            with Server(folder, "-m", path) as server:
                where = f"base_url={server.url}/v1/completions,model={smol.BASE_MODEL}"
                ours, right = scores(harness, folder, "local-completions", where)
            gaps, same = np.abs(ours - theirs), (ours.argmax(1) == theirs.argmax(1)).sum()
            lines.append(
                f"{quant}: {right} right, and {same} of the same choices; log-likelihoods differ "
                f"by {np.median(gaps):.4f} at the median and {gaps.max():.4f} at most"
            )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
