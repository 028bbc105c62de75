"""Budgets and sizes, for a model of 100 MiB whose contexts take 1 MiB for 16 tokens."""

import pytest

from denoised.admission.books import Reading
from denoised.admission.budget import plan_budget
from denoised.admission.sizing import Sizer
from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.errors import ContextLengthExceeded, StartupError
from denoised.host.footprint import HOST, MIB, Bytes, Curve, Footprint, Lengths
from denoised.predecessor.sizes import Sizes
from denoised.settings import Settings
from harness.tasks import method_for


def budget_on(devices, **options):
    def each(mib):
        return Bytes(dict.fromkeys(devices, mib * MIB))

    footprint = Footprint(
        weights=each(100),
        mapped=0,
        context=Curve({1024: each(64)}),
        compute_buffer=Curve({1024: each(16)}),
    )
    readings = {name: Reading(total=mib * MIB, free=mib * MIB) for name, mib in devices.items()}
    return plan_budget(
        Settings(memory_safety_margin_mb=10, **options),
        footprint,
        readings,
        Lengths(usual=2048, long=2048),
    )


@pytest.mark.parametrize(
    ("host", "options", "pool"),
    [
        (9000, {}, (4, 2048)),
        (700, {}, (2, 2048)),
        (200, {}, (1, 1024)),
        (135, {}, (0, 2048)),
        (9000, {"memory_limit_mb": 700}, (2, 2048)),
        (700, {"memory_limit_mb": 9000}, (2, 2048)),
        (700, {"max_concurrent": 9}, (4, 2048)),
        (9000, {"context_pool_size": 7, "n_ctx": 300}, (7, 300)),
    ],
)
def test_the_pool_is_sized_from_the_budget(host, options, pool):
    budget = budget_on({HOST: host}, **options)
    assert (budget.pool_size, budget.pool_tokens) == pool


def test_the_compute_buffer_counts_once():
    exactly = 100 + 128 + 32 + 10  # weights, a context, the compute buffer and the margin
    pools = [budget_on({HOST: mib}).pool_tokens for mib in (exactly, exactly - 1)]
    assert pools == [2048, 1024]


def test_a_model_that_cannot_fit_is_refused_with_its_numbers():
    with pytest.raises(StartupError, match="limited to 120 MiB, but the model takes 100"):
        budget_on({HOST: 120})


@pytest.mark.parametrize(
    ("policy", "limits"), [("largest", [9000, 1000, 2000]), ("sum", [9000, 500, 1500])]
)
def test_the_limit_speaks_of_the_gpus_in_use(policy, limits):
    devices = {HOST: 9000, "A": 1000, "B": 3000}
    budget = budget_on(devices, memory_limit_mb=2000, gpu_memory_policy=policy)
    assert [budget.limits[name] // MIB for name in devices] == limits


def test_given_costs_follow_the_predecessors_formula():
    budget = budget_on(
        {HOST: 9000},
        model_memory_mb=50,
        token_memory_kb=1024,
        request_base_memory_mb=512,
        context_pool_size=1,
        context_pool_n_ctx=512,
    )
    costs = budget.model, budget.pool, budget.base, budget.fresh_cost(600, 90, 700)
    assert [each[HOST] // MIB for each in costs] == [50, 1024, 512, 1212]


def size(
    prompt, limit, canvas=0, host=9000, one_batch=False, options=None, short_tail=True, **asked
):
    budget = budget_on({HOST: host}, **(options or {}))
    method = method_for(
        CanvasParameters(canvas_length=canvas)
        if canvas
        else MaskedParameters(short_tail=short_tail)
    )
    sizer = Sizer(
        budget=budget,
        model_tokens=8192,
        model_limit=method.facts.default_limit,
        one_batch=one_batch,
    )
    context = Sizes(**{"ctx_headroom_tokens": 0} | asked).context_request(budget.settings)
    return sizer.size(prompt, limit, method.parameters, context, budget.for_requests)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (lambda: size(10, None), (8182, 266, 266, True)),
        (lambda: size(10, 8192), (8182, 266, 266, True)),
        (lambda: size(10, 1000, short_tail=False), (1000, 1010, 1010, True)),
        (lambda: size(10, None, short_tail=False), (8182, 266, 266, True)),
        (lambda: size(10, 8192, options={"context_pool_strict": True}), (2038, 266, 266, True)),
        (lambda: size(10, 8192, host=700), (4086, 266, 266, True)),
        (lambda: size(10, 20, n_ctx=3000), (20, 30, 3000, False)),
        (lambda: size(10, None, options={"n_ctx": 3000}), (2990, 266, 3000, True)),
        (lambda: size(10, None, n_ubatch=500, one_batch=True), (490, 266, 266, True)),
        (lambda: size(24, 32, 32, ctx_headroom_tokens=64), (32, 56, 96, True)),
        (lambda: size(24, 33, 32, ctx_headroom_tokens=4000), (33, 88, 4064, True)),
        (lambda: size(24, None, 32), (8160, 280, 280, True)),
        (lambda: size(1500, None, 32, ctx_headroom_tokens=1000), (6688, 2048, 2500, True)),
        (lambda: size(2000, 99999, 32, ctx_headroom_tokens=1000), (6176, 3000, 3000, False)),
    ],
)
def test_limit_first_length_context_and_pool(found, expected):
    result = found()
    is_warm = result.need(result.first).warm is not None
    assert (
        result.max_tokens,
        result.first,
        result.context_tokens(result.first),
        is_warm,
    ) == expected


def test_a_context_grows_by_a_quarter_and_uses_up_a_warm_one_first():
    found = size(10, None, 32)
    lengths = [found.first]
    while lengths[-1] < found.last:
        lengths.append(found.grown(lengths[-1], lengths[-1] + 1))
    assert lengths == [266, 1290, 2048, 3072, 4096, 5120, 6400, 8000, 8170]
    assert found.grown(266, 5000) == 5000


@pytest.mark.parametrize(
    ("attempt", "numbers"),
    [
        (lambda: size(8192, 5), (8193, 8192)),
        (lambda: size(18, 32, 32, n_ctx=8), (50, 8)),
        (lambda: size(10, 20, n_ubatch=16, one_batch=True), (30, 16)),
        (
            lambda: size(10, 20, options={"context_pool_strict": True}, n_ctx=3000),
            (3000, 2048),
        ),
    ],
)
def test_what_is_too_long_is_refused_with_both_numbers(attempt, numbers):
    with pytest.raises(ContextLengthExceeded) as caught:
        attempt()
    assert tuple(caught.value.numbers.values()) == numbers
    assert all(str(number) in caught.value.message for number in numbers)
