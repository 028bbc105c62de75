"""`denoised bench`: runs the rounds, and reports them as a table, as JSON and as a plot."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import count, cycle, islice

from tqdm import tqdm

from denoised.cli.bench.prompts import prompt
from denoised.cli.bench.rounds import Round, run_round
from denoised.cli.client.replies import Messages
from denoised.cli.client.results import Panel, check_outputs, save
from denoised.cli.client.target import Target, target
from denoised.cli.examples import Example, read_examples
from denoised.cli.options import BenchOptions
from denoised.cli.tables import table
from denoised.errors import StartupError
from denoised.settings import Settings

_USUAL_LIMIT = 96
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
    check_outputs(options, options.prompts)
    if options.prompts and options.prompt_tokens:
        raise StartupError("--prompts and --prompt-tokens both say what to ask; give one of them")
    examples = read_examples(options.prompts, options.prompt_column) if options.prompts else []
    if not settings.max_concurrent:
        server_arguments = [*server_arguments, "-np", str(max(options.concurrency))]
    with target(options, settings, server_arguments, _USUAL_LIMIT) as server:
        # Every round asks the same prompts, which real users would not find in the cache.
        if examples and settings.cache_prompt is None:
            server.fields.setdefault("cache_prompt", False)
        rounds = asyncio.run(_measure(options, server, examples))
    print(table([title for title, _ in _COLUMNS.values()], map(_cells, rounds), markdown=True))
    results = {
        "request": server.fields,
        "memory": "resident" if server.own else "booked",
        "rounds": list(map(asdict, rounds)),
    }
    panels = [_panel(rounds, name) for name in ("tokens_per_s", "reply_s", "first_text_s")]
    save(options, results, panels)
    return 0


async def _measure(options: BenchOptions, server: Target, examples: list[Example]) -> list[Round]:
    counts = [max(options.requests, clients) for clients in options.concurrency]
    rounds = []
    async with server.client() as client:
        memory = server.own.resident_memory if server.own else client.reserved_memory
        await client.find_model()
        await client.ask(next(_made_up_chats(0)))  # a first request may pay for loading
        with tqdm(total=sum(counts), unit="request", leave=False, disable=None) as bar:
            for clients, requests in zip(options.concurrency, counts, strict=True):
                bar.set_description(f"{clients} at once")
                if examples:
                    source: Iterator[Messages] = cycle(example.messages for example in examples)
                else:
                    source = _made_up_chats(options.prompt_tokens)
                chats = list(islice(source, requests))
                rounds.append(await run_round(client, clients, chats, memory, bar.update))
    return rounds


def _made_up_chats(prompt_tokens: int) -> Iterator[Messages]:
    label = f"{secrets.randbelow(1000):03}"
    for number in count():
        yield [{"role": "user", "content": prompt(number, prompt_tokens, label)}]


def _cells(result: Round) -> list[str | None]:
    cells = []
    for name, (_, form) in _COLUMNS.items():
        value = getattr(result, name)
        cells.append(None if value is None else format(value, form))
    return cells


def _panel(rounds: Sequence[Round], name: str) -> Panel:
    values = {str(result.clients): getattr(result, name) for result in rounds}
    known = {clients: value for clients, value in values.items() if value is not None}
    title, form = _COLUMNS[name]
    return Panel(title=title, form=form, bars=known, axis="Clients")
