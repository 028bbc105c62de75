import pytest

from tests.server.test_metrics import samples
from tests.support.recorded import RANDOM_CANVAS


@pytest.mark.parametrize("canvas", [False, True])
def test_batched_replies_equal_those_that_take_turns(serve, tiny_file, canvas):
    model = RANDOM_CANVAS if canvas else tiny_file
    prompts = ["Hello", "A longer prompt, in several chunks. " * 3, "Hi", "One more"]
    found = []
    for flags in ([], ["--no-cont-batching"]):
        server = serve("--canvas-steps", 3, "-ub", 32, *flags, model=model)
        response = server.complete(prompts, max_tokens=40, seed=1, logprobs=0)
        size = server.closing_record(response)["batch_size"]
        assert samples(server)["denoised_batch_size_sum",] == pytest.approx(size, abs=0.01)
        found.append((size, response.json()["choices"]))
        server.assert_all_released()
    (batched, together), (single, alone) = found
    assert batched > single == 1
    for one, other in zip(together, alone, strict=True):
        assert one["text"] == other["text"]
        odds = [each["logprobs"]["token_logprobs"] for each in (one, other)]
        assert odds[0] == pytest.approx(odds[1], abs=0.02)


def test_more_than_sixteen_requests_share_a_step(serve):
    server = serve("-np", 20, "-c", 256)
    response = server.complete(["Hello"] * 10, n=2, max_tokens=96, tail_length=8)
    assert response.json()["usage"]["completion_tokens"] == 20 * 96
    assert server.closing_record(response)["batch_size"] > 16


def test_the_exact_preset_is_the_reference_sampler_on_libllama(serve, tiny):
    off = "--confidence-threshold", 0, "--no-dual-cache", "--no-short-tail", "--no-early-stop"
    reference = serve("--backend", "llama", *off).complete(max_tokens=12).json()
    assert tiny.complete(max_tokens=12, preset="exact").json()["choices"] == reference["choices"]
    assert tiny.complete(preset="quick").json()["error"]["param"] == "preset"
