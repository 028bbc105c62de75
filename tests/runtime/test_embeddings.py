"""A segment whose embeddings are the model's own for other tokens gives those tokens' logits."""

import ctypes
from dataclasses import replace

import gguf
import llama_cpp
import numpy as np
import pytest

from denoised.errors import InvalidRequest
from denoised.steps.arrays import every_row
from denoised.steps.segment import Attention, Embeddings, Segment
from harness.backends import bidirectional, loaded, logits_of, some_tokens
from harness.ggufs import blocks
from harness.ggufs.tiny import rewrite, write_masked
from tests.support.recorded import RANDOM_CANVAS

MASKED = ["llada", "llada-moe", "dream", "rnd1"]
FAMILIES = [*MASKED, "llada2", "nemotron", "diffusion-gemma"]
DEVICES = {
    "our kernels": {},
    "ggml's kernels": {"cpu_kernels": "ggml"},
    "one GPU": {"n_gpu_layers": "all", "split_mode": "none"},
    "two GPUs": {"n_gpu_layers": "all"},
    "partly on a GPU": {"n_gpu_layers": 2, "split_mode": "none"},
}
PLACEHOLDER = 3


class Model:
    def __init__(self, family, folder):
        self.family = family
        path = folder / f"{family}.gguf"
        if family in MASKED:
            self.path = write_masked(path, family)
        elif family == "llada2":
            self.path = blocks.write_llada2(path)
        elif family == "nemotron":
            self.path = blocks.write_nemotron(path)
        else:
            self.path = RANDOM_CANVAS
        tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(self.path).tensors}
        self.table = np.array(tensors["token_embd.weight"])
        if family == "diffusion-gemma":
            self.table *= np.float32(np.sqrt(self.table.shape[1]))

    def steps(self, seed, rows):
        """Returns a request's segments, with a prefill first if the family has one."""
        tokens = some_tokens(2 * rows, 288, seed)
        if self.family in MASKED:
            return [bidirectional(tokens), bidirectional(tokens[rows:], rows, 2 * rows)]
        prompt = Segment(
            tokens=tokens[:rows],
            start=0,
            kv_length=rows,
            attention=Attention.CAUSAL,
            outputs=every_row(0),
        )
        reply = Segment(
            tokens=tokens[rows:],
            start=rows,
            kv_length=2 * rows,
            attention=Attention.CANVAS if self.family == "diffusion-gemma" else Attention.BLOCK,
            outputs=every_row(rows),
        )
        return [prompt, reply]

    def embedded(self, segment):
        """Returns the segment with two runs of its tokens given as embeddings only."""
        tokens = segment.tokens.copy()
        embeddings = []
        for run in slice(2, 9), slice(len(tokens) - 4, len(tokens)):
            embeddings.append(Embeddings(run.start, self.table[tokens[run]]))
            tokens[run] = PLACEHOLDER
        return replace(segment, tokens=tokens, embeddings=tuple(embeddings))

    def placeholders_only(self, segment):
        return replace(self.embedded(segment), embeddings=())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embeddings")
    return {family: Model(family, folder) for family in FAMILIES}


@pytest.fixture(params=DEVICES)
def options(request):
    if "GPU" in request.param:
        request.getfixturevalue("two_gpus")
    return DEVICES[request.param] | {"threads": 1}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_request_of_a_batch_gets_the_logits_of_its_tokens(models, family, options):
    model = models[family]
    requests = [model.steps(seed, rows) for seed, rows in enumerate((19, 13, 32))]

    def last_logits(change):
        """Changes the first and the last request. The work is not in the order of its contexts."""
        for first, second, third in zip(*requests, strict=True):
            segments = change(first), second, change(third)
            outputs = backend.run(list(zip(contexts[::-1], segments, strict=True)))
        pairs = zip(outputs, segments, strict=True)
        return [output.logits(segment.outputs) for output, segment in pairs]

    with loaded(model.path, 512, 256, **options) as (backend, _):
        assert bool(backend.placement.gpus) == ("n_gpu_layers" in options)
        contexts = backend.new_contexts(3, 256)
        expected = last_logits(lambda segment: segment)
        found = last_logits(model.embedded)
        without = last_logits(model.placeholders_only)
        for context in contexts:
            context.free()
    assert np.array_equal(np.concatenate(found), np.concatenate(expected))
    assert np.abs(without[0] - expected[0]).max() > 1


def test_a_pass_that_is_cut_between_layers_takes_them_once(models, options):
    model = models["llada"]
    segment = bidirectional(some_tokens(40))

    def in_parts(segment):
        for layer in range(backend.layers):
            logits_of(backend, other, model.embedded(bidirectional(some_tokens(40, seed=2))))
            output = backend.run_layers(context, segment, range(layer, layer + 1))
        return output.logits(segment.outputs)

    with loaded(model.path, **options) as (backend, context):
        (other,) = backend.new_contexts(1, 256)
        assert backend.layers == 3
        assert np.array_equal(in_parts(model.embedded(segment)), in_parts(segment))
        other.free()


def test_the_placeholders_own_embedding_reaches_no_row(models, tmp_path):
    model = models["llada"]
    table = model.table.copy()
    table[PLACEHOLDER] = np.nan
    path = rewrite(model.path, tmp_path / "m.gguf", {"token_embd.weight": table})
    with loaded(path) as (backend, context):
        found = logits_of(backend, context, model.embedded(bidirectional(some_tokens(20))))
    assert np.isfinite(found).all()


def compute_buffer_sizes(backend):
    """Returns the bytes that ggml holds for the layers' graphs, by device."""
    runner = backend._buffers.layers
    size_of = llama_cpp.llama_cpp._lib["ggml_backend_sched_get_buffer_size"]
    size_of.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    size_of.restype = ctypes.c_size_t
    return [size_of(runner._handle, handle) for handle in runner._backends]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_largest_step_with_embeddings_fits_the_reserved_buffer(models, family, options):
    model = models[family]
    with loaded(model.path, 256, 256, max_concurrent=1, **options) as (backend, context):
        reserved = compute_buffer_sizes(backend)
        backend.run([(context, model.embedded(backend._model.largest_step(256)))])
        assert compute_buffer_sizes(backend) == reserved


@pytest.mark.parametrize(
    ("first_row", "shape", "words"),
    [(-1, (2, 64), "do not fit"), (8, (2, 64), "do not fit"), (0, (2, 1), "the width 64")],
)
def test_embeddings_that_do_not_fit_their_segment_are_refused(tiny_file, first_row, shape, words):
    embeddings = Embeddings(first_row, np.zeros(shape, np.float32))
    segment = replace(bidirectional(some_tokens(9)), embeddings=(embeddings,))
    with loaded(tiny_file) as (backend, context), pytest.raises(ValueError, match=words):
        backend.run([(context, segment)])


def test_the_llama_back_end_refuses_them(models):
    model = models["llada"]
    with (
        loaded(model.path, backend="llama") as (backend, context),
        pytest.raises(InvalidRequest, match="use --backend graph"),
    ):
        backend.run([(context, model.embedded(bidirectional(some_tokens(20))))])
