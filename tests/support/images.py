"""Replays on our graph the prompt with two images that `transformers` read."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from PIL import Image

from denoised.chat.images import GivenImage, mark
from denoised.decoding.prefill import prefill
from denoised.decoding.prompt import Prompt
from denoised.models.description import describe
from denoised.serving.model import Model
from denoised.settings import Settings
from denoised.steps.segment import Attention
from harness.backends import bidirectional, loaded, logits_of
from harness.cases import DATA
from harness.ggufs.vision import with_image_tokens, write_random_projector
from harness.pictures import in_base64
from tests.support.recorded import RANDOM_CANVAS

with np.load(DATA / "random-canvas.images.npz") as arrays:
    RECORDED = SimpleNamespace(**arrays)
IMAGE_TOKENS = [285, 286, 287]


def write_files(folder):
    model = with_image_tokens(RANDOM_CANVAS, folder / "m.gguf", IMAGE_TOKENS)
    return model, write_random_projector(folder / "mmproj.gguf", 32)


def recorded_prompt(model):
    """Our own tokens and spans for the two images, between the recorded text tokens."""
    files = (in_base64(Image.fromarray(pixels)) for pixels in (RECORDED.image_0, RECORDED.image_1))
    images = [GivenImage(param="image", data=file) for file in files]
    ours = model.encode(mark(0) + mark(1), 999, images, add_bos=False)
    assert ours.tokens.tolist() == [token for token in RECORDED.prompt if token in IMAGE_TOKENS]
    starts = np.flatnonzero(RECORDED.prompt == IMAGE_TOKENS[0]) + 1
    spans = [
        replace(span, start=int(start)) for span, start in zip(ours.spans, starts, strict=True)
    ]
    return Prompt(RECORDED.prompt.astype(np.int32), tuple(spans))


def encoded(backend, span):
    encoding = backend.image_encoder.begin(span.picture, span.part, span.length)
    while (values := encoding.advance(0)) is None:
        pass
    return values


@contextmanager
def seeing(files, **options):
    path, projector = files
    options |= {"mmproj": projector, "image_max_tokens": 70}
    model = Model(describe(path), Settings(**options))
    with loaded(path, 256, **options) as (backend, context):
        backend.image_encoder.load(model.tokenizer.vocabulary)
        yield model, backend, context


def replay_images(files, rule, change=lambda rows: rows, **options):
    """Returns the projector's rows, and the logits of a canvas after them."""
    with seeing(files, image_attention=rule, **options) as (model, backend, context):
        prompt = recorded_prompt(model)
        rows = {span.start: change(encoded(backend, span)) for span in prompt.spans}
        for chunk in prefill(prompt, 0, 32):
            backend.run([(context, prompt.with_media(chunk, rows))])
        canvas = RECORDED.canvas.astype(np.int32)
        segment = bidirectional(canvas, len(prompt), len(prompt) + len(canvas))
        logits = logits_of(backend, context, replace(segment, attention=Attention.CANVAS))
    return np.concatenate(list(rows.values())), logits


def median_error(found, expected):
    return np.median((found - expected).std(axis=-1) / expected.std(axis=-1))
