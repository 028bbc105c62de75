"""`denoised eval`: asks each prompt under each preset, and reports what it cost."""

import asyncio
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tqdm import tqdm

from denoised._version import find_version
from denoised.cli.client.replies import BadRequest, Client
from denoised.cli.client.results import check_outputs, save
from denoised.cli.client.target import Target, target
from denoised.cli.eval.grading import answer_in, check_expected
from denoised.cli.eval.journal import Journal, SavedReply, key_of
from denoised.cli.eval.summary import Outcome, panels, summarise, summary_table
from denoised.cli.examples import Example, read_examples
from denoised.cli.options import EvalOptions
from denoised.errors import StartupError
from denoised.settings import Settings

_USUAL_LIMIT = 256
# Every preset gets the same random numbers, and none gains from another's prefill.
_FIELDS = {"seed": 0, "cache_prompt": False}
_HELLO = [{"role": "user", "content": "Hello"}]


def evaluate(path: Path, options: EvalOptions, settings: Settings, arguments: Sequence[str]) -> int:
    replies = options.replies or Path(f"{path.stem}.replies.jsonl")
    check_outputs(options, path, replies)
    if settings.preset or "preset" in (options.extra_body or {}):
        raise StartupError("eval sets the preset itself; choose some with --presets")
    examples = _examples(path, options)
    run = _Evaluation(presets=list(dict.fromkeys(options.presets)), journal=Journal(replies))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with target(options, settings, arguments, _USUAL_LIMIT) as server:
        given = settings.given_decoding_options()
        for name, default in _FIELDS.items():
            server.fields.setdefault(name, given.get(name, default))
        try:
            asyncio.run(run.measure(server, examples, settings))
        except KeyboardInterrupt:
            done = f"{len(run.outcomes)} of {len(examples)} prompts"
            _say(f"stopped after {done}; run the same command to go on")
    if run.outcomes:
        summaries = [summarise(preset, run.outcomes, options.match) for preset in run.presets]
        print(summary_table(summaries))
        results = {
            "request": server.fields,
            "match": options.match,
            "complete": run.is_complete,
            "refused_lines": list(run.refused),
            "presets": list(map(asdict, summaries)),
        }
        save(options, results, panels(summaries))
    run.explain()
    if not run.is_complete:
        return 130
    return 0 if run.outcomes else 1


def _examples(path: Path, options: EvalOptions) -> list[Example]:
    examples = read_examples(path, options.prompt_column, options.expected_column)[: options.limit]
    try:
        for example in examples:
            check_expected(example, options.match)
    except ValueError as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    ungraded = [example for example in examples if not example.expected]
    if ungraded:
        share = f"{len(ungraded)} of {len(examples)} prompts"
        _say(f"no expected answer for {share} (see --expected-column)")
    return examples


@dataclass(kw_only=True)
class _Evaluation:
    presets: Sequence[str]
    journal: Journal
    outcomes: list[Outcome] = field(default_factory=list)
    refused: dict[int, str] = field(default_factory=dict)  # the reasons, by line
    reused: int = 0
    is_complete: bool = False

    async def measure(self, server: Target, examples: list[Example], settings: Settings) -> None:
        async with server.client() as client:
            model = await client.find_model()
            # A first request may pay for loading. A mistake in the options shows here too.
            greeting = await client.ask(_HELLO, max_tokens=1, min_tokens=0)
            if not greeting.preset:
                raise StartupError(f"{server.url} names no preset in its replies; upgrade it")
            flags = settings.model_dump(exclude_defaults=True) if server.own else server.url
            setup = key_of(find_version(), model, flags, client.fields)
            progress = tqdm(examples, unit="prompt", leave=False, disable=None)
            for index, example in enumerate(progress):
                await self._ask_presets(client, example, key_of(setup, index, example.messages))
        self.is_complete = True

    async def _ask_presets(self, client: Client, example: Example, key: str) -> None:
        """The presets take turns, so that other load on the machine slows them alike."""
        replies = {}
        try:
            for preset in self.presets:
                replies[preset] = await self._reply(client, example, preset, key_of(key, preset))
        except BadRequest as error:
            self.refused[example.line] = str(error)
        else:
            self.outcomes.append(Outcome(example, replies))

    async def _reply(self, client: Client, example: Example, preset: str, key: str) -> SavedReply:
        if key in self.journal.replies:
            self.reused += 1
            return self.journal.replies[key]
        reply = await client.ask(example.messages, preset=preset)
        if not reply.usage:
            raise StartupError("the server's reply broke off; run the same command to go on")
        saved = SavedReply(
            key=key,
            line=example.line,
            preset=preset,
            ran=reply.preset,
            reply=answer_in(reply.answer),
            finish_reason=reply.finish_reason,
            tokens=reply.usage["completion_tokens"],
            steps=reply.usage["steps"],
            seconds=reply.seconds,
        )
        self.journal.add(saved)
        return saved

    def explain(self) -> None:
        """Says what a reader of the table must know."""
        if self.refused:
            line, reason = next(iter(self.refused.items()))
            _say(f"refused and left out: {len(self.refused)} of the prompts. Line {line}: {reason}")
        replies = self.outcomes[0].replies if self.outcomes else {}
        changed = [preset for preset, reply in replies.items() if reply.ran != preset]
        if changed:
            _say(f"other options have changed what these presets set: {', '.join(changed)}")
        if self.reused:
            _say(f"replies reused: {self.reused}; delete {self.journal.path} to start anew")
        elif self.outcomes:
            _say(f"the replies are in {self.journal.path}")


def _say(text: str) -> None:
    print(f"denoised: {text}", file=sys.stderr)
