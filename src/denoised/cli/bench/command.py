"""`denoised bench`: runs the rounds, and reports them as a table, as JSON and as a plot."""

import asyncio
import json
import secrets
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm

from denoised import __version__, system
from denoised.cli.bench.client import Client
from denoised.cli.bench.own_server import OwnServer, own_server
from denoised.cli.bench.prompts import prompt
from denoised.cli.bench.rounds import Round, run_round
from denoised.cli.options import BenchOptions
from denoised.errors import StartupError
from denoised.settings import Settings
from denoised.tables import table

_USUAL_LIMIT = 96
_TIMEOUT = httpx.Timeout(3600, connect=10)
_COLUMNS = {
    "clients": ("Clients", "d"),
    "first_text_s": ("First text, s", ".2f"),
    "reply_s": ("Reply, s", ".2f"),
    "tokens_per_s": ("Tokens a second", ".1f"),
    "reply_tokens": ("Tokens a reply", ".1f"),
    "steps": ("Steps a reply", ".1f"),
    "peak_memory_mib": ("Peak MiB", ".0f"),
}


def bench(options: BenchOptions, settings: Settings, server_arguments: Sequence[str]) -> int:
    _check(options, settings)
    fields: dict[str, Any] = {"max_tokens": settings.max_tokens or _USUAL_LIMIT}
    key = next(iter(settings.api_key), "")
    if options.url:
        fields |= settings.decoding_options()
        fields |= {"model": settings.alias} if settings.alias else {}
    fields |= options.extra_body or {}
    if options.url:
        rounds = asyncio.run(_measure(options, options.url, key, fields))
    else:
        pool = [] if settings.max_concurrent else ["-np", str(max(options.concurrency))]
        with own_server([*server_arguments, *pool], key := key or secrets.token_hex()) as server:
            rounds = asyncio.run(_measure(options, server.url, key, fields, server))
    print(_table(rounds))
    memory = "booked" if options.url else "resident"
    found: dict[str, Any] = {"version": __version__, "request": fields, "memory": memory}
    try:
        if options.json_file:
            found["rounds"] = list(map(asdict, rounds))
            options.json_file.write_text(json.dumps(found, indent=2) + "\n")
        if options.plot:
            _plot(rounds, str(fields["model"]), options.plot)
    except OSError as error:
        target = error.filename or "the results"  # a full disk names no file
        raise StartupError(f"cannot write {target}: {system.reason(error)}") from None
    return 0


def _check(options: BenchOptions, settings: Settings) -> None:
    """Rejects bad options now, not after minutes of benchmarking."""
    if options.url and (settings.model or settings.hf_repo):
        raise StartupError("--url and a model both say what to benchmark; give one of them")
    for flag, path in (("--json", options.json_file), ("--plot", options.plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise StartupError(f"{flag}: {path} is not a file in a folder that exists")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError(f"--plot: {options.plot} must end in .png, .svg or .pdf")
    if options.plot and not find_spec("matplotlib"):
        raise StartupError("--plot needs matplotlib; run pip install matplotlib")


async def _measure(
    options: BenchOptions, url: str, key: str, fields: dict[str, Any], own: OwnServer | None = None
) -> list[Round]:
    async with httpx.AsyncClient(
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=_TIMEOUT,
        limits=httpx.Limits(max_connections=None),
        # A server that we started is on loopback: no proxy reaches it, and no certificate names it.
        verify=not own,
        trust_env=not own,
    ) as http:
        client, rounds = Client(http, url.rstrip("/").removesuffix("/v1"), fields), []
        memory = own.resident_memory if own else client.reserved_memory
        counts = [max(options.requests, clients) for clients in options.concurrency]
        await client.find_model()
        await client.ask(prompt(0))  # a first request may pay for loading
        with tqdm(total=sum(counts), unit="request", leave=False, disable=None) as bar:
            for clients, count in zip(options.concurrency, counts, strict=True):
                bar.set_description(f"{clients} at once")
                label = f"{secrets.randbelow(1000):03}"
                prompts = [prompt(i, options.prompt_tokens, label) for i in range(count)]
                rounds.append(await run_round(client, clients, prompts, memory, bar.update))
    return rounds


def _table(rounds: Sequence[Round]) -> str:
    def cells(each: Round) -> list[str | None]:
        values = ((getattr(each, name), form) for name, (_, form) in _COLUMNS.items())
        return [None if value is None else format(value, form) for value, form in values]

    titles = [title for title, _ in _COLUMNS.values()]
    return table(titles, map(cells, rounds), markdown=True)


def _plot(rounds: Sequence[Round], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for index, name in enumerate(("tokens_per_s", "reply_s", "first_text_s"), 1):
        (heading, form), axes = _COLUMNS[name], figure.add_subplot(1, 3, index)
        known = [each for each in rounds if getattr(each, name) is not None]
        bars = axes.bar([str(r.clients) for r in known], [getattr(r, name) for r in known])
        axes.bar_label(bars, fmt=f"%{form}")
        axes.set(title=heading, xlabel="Clients", yticks=[], ymargin=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path)
