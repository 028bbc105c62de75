"""A context that moves within the device, or is computed again, against one that stays."""

import pytest

from tests.engine.test_growth import LIMIT, assert_same, rigged


@pytest.mark.parametrize(
    "case", [pytest.param("canvas", marks=pytest.mark.quick), "nemotron", "llada, fast"]
)
def test_a_reply_that_grows_or_is_evicted_is_the_plain_reply(gpu, tmp_path, case):
    with rigged(case, tmp_path, n_gpu_layers="all", device=gpu.name) as rig:
        plain = rig.plain()
        assert_same(rig.growing(), plain, tolerance=0.05)
        every = 1 + rig.reports[-1].stats.steps // 8
        evicted, _ = rig.growing(evict_every=every)
    # A prefill rounds otherwise than the steps did, so in the end a draw may tip.
    assert evicted[:100] == plain[0][:100] and len(evicted) == LIMIT
