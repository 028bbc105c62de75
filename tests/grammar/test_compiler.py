import asyncio
import subprocess

from denoised.chat.syntax import GEMMA
from denoised.errors import QueueFull
from denoised.grammar.compiler import Compiler
from denoised.grammar.composing import compose
from denoised.grammar.constraints import Constraint, Constraints


def test_a_schema_is_compiled_once_however_it_is_asked_for(monkeypatch):
    runs, run = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: runs.append(1) or run(*a, **k))
    constraints = Constraints(
        answer=Constraint(kind="json", value={"type": "boolean"}, param="response_format"), tools={}
    )

    async def ask():
        compiler = Compiler(GEMMA, GEMMA.markers, 1000, 60)
        together = await asyncio.gather(*(compiler.compile(constraints) for _ in range(3)))
        return [*together, await compiler.compile(constraints)]

    assert asyncio.run(ask()) == [compose(constraints, GEMMA, GEMMA.markers)] * 4
    assert len(runs) == 1


def test_only_so_many_new_schemas_may_wait(monkeypatch):
    monkeypatch.setattr("denoised.grammar.compiler._MOST_WAITING", 1)

    async def ask():
        compiler = Compiler(GEMMA, GEMMA.markers, 1000, 60)
        jobs = (
            compiler.compile(
                Constraints(answer=Constraint(kind="regex", value=each, param="regex"), tools={})
            )
            for each in "abc"
        )
        return await asyncio.gather(*jobs, return_exceptions=True)

    assert {isinstance(each, QueueFull) for each in asyncio.run(ask())} == {False, True}
