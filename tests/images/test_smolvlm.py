"""Real weights that see: SmolVLM-256M, decoded causally, against llama.cpp's own path."""

import ctypes
import os
from contextlib import ExitStack

import numpy as np
import pytest

from denoised.runtime.ggml import llama
from denoised.runtime.image_encoder import load_mtmd
from harness.ggufs import smolvlm
from harness.pictures import image_part, shape_on_white
from harness.server import Server

pytestmark = pytest.mark.slow
TOKENS = 24
QUESTION = "What is the colour and the shape in this image?"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return smolvlm.write(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    flags = "-m", files[0], "--mmproj", files[1], "--draft-length", 0, "-n", TOKENS
    with Server(tmp_path_factory.mktemp("server"), *flags) as server:
        yield server


def describe(server, image):
    messages = [
        {"role": "user", "content": [image_part(image), {"type": "text", "text": QUESTION}]}
    ]
    return server.sdk.chat.completions.create(model="m", messages=messages, temperature=0)


def llama_cpps_reply(files, image):
    """Returns the prompt's length and the greedy reply, with libmtmd's tokens and its decoding."""
    mtmd = load_mtmd()
    with ExitStack() as cleanup:
        model = llama.llama_model_load_from_file(
            os.fsencode(files[0]), llama.llama_model_default_params()
        )
        cleanup.callback(llama.llama_model_free, model)
        options = llama.llama_context_default_params()
        options.n_threads = options.n_threads_batch = 2
        context = llama.llama_init_from_model(model, options)
        cleanup.callback(llama.llama_free, context)
        options = mtmd.mtmd_context_params_default()
        options.n_threads = 2
        options.use_gpu = False
        vision = mtmd.mtmd_init_from_file(os.fsencode(files[1]), model, options)
        cleanup.callback(mtmd.mtmd_free, vision)

        pixels = (ctypes.c_uint8 * (3 * image.width * image.height))(*image.tobytes())
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(*image.size, pixels))
        marker = mtmd.mtmd_default_marker().decode()
        prompt = f"<|im_start|>User:{marker}{QUESTION}<end_of_utterance>\nAssistant:".encode()
        text = mtmd.mtmd_input_text(text=prompt, text_len=len(prompt), parse_special=True)
        chunks = mtmd.mtmd_input_chunks_init()
        assert not mtmd.mtmd_tokenize(vision, chunks, ctypes.byref(text), bitmaps, 1)
        length = ctypes.c_int32()
        assert not mtmd.mtmd_helper_eval_chunks(
            vision, context, chunks, 0, 0, 512, True, ctypes.byref(length)
        )
        return length.value, greedy_text(context, llama.llama_model_get_vocab(model))


def greedy_text(context, vocabulary):
    pieces = []
    for _ in range(TOKENS):
        logits = llama.llama_get_logits_ith(context, -1)
        token = np.ctypeslib.as_array(logits, (llama.llama_vocab_n_tokens(vocabulary),)).argmax()
        if llama.llama_vocab_is_eog(vocabulary, token):
            break
        piece = ctypes.create_string_buffer(64)
        llama.llama_token_to_piece(vocabulary, token, piece, len(piece), 0, False)
        pieces.append(piece.value)
        tokens = (ctypes.c_int32 * 1)(token)
        assert not llama.llama_decode(context, llama.llama_batch_get_one(tokens, 1))
    return b"".join(pieces).decode()


@pytest.mark.parametrize(("shape", "colour"), [("circle", "red"), ("triangle", "green")])
def test_it_names_what_was_drawn(server, shape, colour):
    reply = describe(server, shape_on_white(shape, colour, (400, 200)))
    said = reply.choices[0].message.content.lower()
    assert shape in said and colour in said


def test_its_reply_is_llama_cpps(server, files):
    image = shape_on_white("square", "blue", (200, 400))
    reply = describe(server, image)
    length, expected = llama_cpps_reply(files, image)
    assert "blue" in expected.lower()
    assert reply.usage.prompt_tokens == length
    assert reply.choices[0].message.content.strip() == expected.strip()
