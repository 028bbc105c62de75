"""`denoised check`: compares trials, asks questions, and prints what a bug report needs."""

import os
import platform
import secrets
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from denoised._version import find_version
from denoised.admission.budget import how_it_fits
from denoised.admission.monitor import read_host
from denoised.chat.tokenizer import Tokenizer
from denoised.cli.check.questions import ask_all
from denoised.cli.check.trial import ROWS, Trial, run_trial
from denoised.cli.client.own_server import own_server
from denoised.decoding.check_steps import check_steps
from denoised.errors import RequestError, StartupError
from denoised.fetch.locate import locate, with_projector
from denoised.fetch.options import FetchOptions
from denoised.host import system
from denoised.host.footprint import HOST, MIB
from denoised.models.description import describe
from denoised.models.loading import gpus_in_use
from denoised.runtime import kernels
from denoised.runtime.attention_check import attention_error
from denoised.runtime.devices import cpu, describe_devices
from denoised.settings import Settings
from denoised.steps.arrays import Floats
from denoised.telemetry.logs import configure_logs, stderr

_TEXT = (
    "The river rises in the mountains and flows west to the sea. On its way it passes three towns, "
    "and each has a stone bridge. In spring the snow melts, and the water is high and cold. "
)
# The median row's error, relative to the logits' standard deviation; unrelated logits give 1.4.
# Rounding can route a token to another expert, which adds far more error than the rounding.
_DENSE_TOLERANCE = 0.15
_EXPERTS_TOLERANCE = 0.35
_SAMPLING_TOLERANCE = 0.02
_ATTENTION_TOLERANCE = 0.002


def check(settings: Settings, arguments: Sequence[str]) -> int:
    """`arguments` are the flags that gave the settings, for a server."""
    verdicts = [_check_numbers(settings), _check_answers(settings, arguments)]
    _say("All checks passed." if all(verdicts) else "A check failed. Please report this output.")
    return 0 if all(verdicts) else 1


def _check_answers(settings: Settings, arguments: Sequence[str]) -> bool:
    key = settings.api_key[0] if settings.api_key else secrets.token_hex()
    verdicts = []
    with own_server(arguments, key, port=0) as server:
        for answer in ask_all(server.url, key):
            verdict = {True: "ok", False: "WRONG", None: "not asked"}[answer.is_right]
            _say(f"{answer.question.name}: {answer.shown}: {verdict}")
            if answer.is_right is not None:
                verdicts.append(answer.is_right)
    if not verdicts:
        _say("The model takes none of the questions, so we cannot say whether it answers sensibly.")
    elif all(verdicts):
        _say("The model answers sensibly.")
    elif verdicts.count(True) > verdicts.count(False):
        _say("The model mostly answers sensibly. Only a very small one should miss a question.")
    else:
        _say("The model does NOT answer sensibly. Its file may be damaged, or converted wrongly.")
        return False
    return True


def _check_numbers(settings: Settings) -> bool:
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    try:
        # In a child process, so that we can still give advice if ggml aborts.
        return system.in_child(_check_with_logs, settings)
    except ChildProcessError:
        raise StartupError("the check crashed; try -fa off, then -ngl 0") from None
    except RequestError as error:
        raise StartupError(f"{error}; try a lower -ngl, or --cpu-moe") from None


def _check_with_logs(settings: Settings) -> bool:
    configure_logs(settings.log_level)
    try:
        return check_model(settings)
    finally:
        stderr().flush()


def check_model(settings: Settings) -> bool:
    """Checks the numbers that the devices compute, and returns whether all are right."""
    gpus = gpus_in_use(settings)  # first, so that a wrong choice of devices costs no download
    path = locate(settings)
    model = describe(path)
    settings = with_projector(settings, model, FetchOptions())
    vocabulary = model.load_vocabulary()
    traits = model.traits(vocabulary, settings.mask_token, settings.shift_logits)
    text = np.array(Tokenizer(vocabulary).encode(_TEXT * 3)[: 2 * ROWS], np.int32)
    # Use real text: with random tokens, rounding often changes the choice of experts.
    steps = check_steps(model.family.method.parameters.shape, text, ROWS, traits.mask_token)
    has_experts = f"{model.file.architecture}.expert_count" in model.file.metadata
    tolerance = _EXPERTS_TOLERANCE if has_experts else _DENSE_TOLERANCE

    def trial(**changes: Any) -> Trial:
        changed = settings.model_copy(update={"n_batch": 0, "n_ubatch": 0} | changes)
        fits = partial(how_it_fits, changed, model.lengths(changed), read_host())
        return run_trial(path, changed, fits, steps)

    _say(f"denoised {find_version()}, llama-cpp-python {version('llama-cpp-python')}")
    _say(f"Python {platform.python_version()} on {platform.platform()}")
    _say(describe_devices([cpu(), *gpus]))
    _say(f"Model: {path.name} ({model.file.architecture})")
    ours = trial()
    verdicts = _describe(ours, settings)
    if ours.packed_layers:
        verdicts.append(_check_attention(ours))
    plain = trial(n_gpu_layers=0, flash_attn="off", repack=False, cpu_kernels="ggml").logits
    advice = "-fa off, then --cpu-kernels ggml, then --no-repack or --cpu-moe, then -ngl 0"
    verdicts.append(
        _compare("a CPU-only run with ggml's kernels", ours.logits, plain, tolerance, advice)
    )
    if model.family.known_to_llama and ours.backend == "graph":
        theirs = trial(backend="llama").logits
        verdicts.append(_compare("libllama", ours.logits, theirs, tolerance, "--backend llama"))
    return all(verdicts)


def _describe(trial: Trial, settings: Settings) -> list[bool]:
    """Prints how a trial ran, and returns the verdicts on its memory and its sampler."""
    _say(f"Back end: {trial.backend}, with these {trial.placement}")
    kernels_name = "ggml" if trial.kernels == "ggml" else f"denoised, for {trial.kernels}"
    _say(f"CPU kernels: {kernels_name}")
    _say(f"Time for one step with logits for {ROWS} tokens: {1000 * trial.step_seconds:.1f} ms")
    _say(f"Operations that fall back to the CPU: {', '.join(trial.declined) or 'none'}")
    verdicts = []
    for name, predicted in trial.predicted.items():
        taken = trial.taken[name]
        margin = settings.memory_safety_margin_mb * MIB
        line = f"Memory on {name}: predicted {predicted / MIB:.0f} MiB, used {taken / MIB:.0f} MiB"
        # The server measures a GPU's own libraries at warm-up, and reserves that too.
        allowed = predicted + margin * (1 if name == HOST else 2)
        verdicts.append(_verdict(line, taken <= allowed, "a larger --memory-safety-margin-mb"))
    line = f"Sampler against a NumPy reference: differs by {trial.sampling_error:.1e}"
    advice = "--backend llama or -ngl 0, or download the file again"
    return [*verdicts, _verdict(line, trial.sampling_error < _SAMPLING_TOLERANCE, advice)]


def _check_attention(trial: Trial) -> bool:
    """The model's own steps are too short to reach most of the attention's code."""
    ours = kernels.available()[trial.kernels]
    error = np.max([attention_error(ours, layer, trial.threads) for layer in trial.packed_layers])
    line = f"Attention over a long context, against a NumPy reference: differs by {error:.1e}"
    return _verdict(line, bool(error < _ATTENTION_TOLERANCE), "--cpu-kernels ggml")


def _compare(name: str, ours: Floats, theirs: Floats, tolerance: float, advice: str) -> bool:
    errors = (ours - theirs).std(axis=1) / theirs.std(axis=1)
    same = (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean()
    line = (
        f"Logits against {name}: median relative error {np.median(errors):.3f} "
        f"(limit {tolerance}), worst {errors.max():.3f}, same top token at {same:.0%} of positions"
    )
    return _verdict(line, bool(np.median(errors) <= tolerance), advice)


def _verdict(line: str, good: bool, advice: str) -> bool:
    _say(f"{line}: ok" if good else f"{line}: MISMATCH. Try {advice}")
    return good


def _say(line: str) -> None:
    print(line, flush=True)
