"""llama.cpp's tokeniser, loaded without the weights and without opening a GPU."""

import ctypes
import weakref

from denoised.runtime.ggml import llama, load_library
from denoised.runtime.gguf_file import Source, held_parts
from denoised.runtime.llama_model import load_model


class Vocabulary:
    def __init__(self, source: Source, architecture: str) -> None:
        """`architecture` is one that llama.cpp knows, and need not be the file's own."""
        load_library()
        model = _load_without_weights(source, architecture)
        weakref.finalize(self, llama.llama_model_free, model).atexit = False
        self.model = model  # a `llama_model` without weights
        vocab = llama.llama_model_get_vocab(model)
        self._vocab = vocab
        self.size: int = llama.llama_vocab_n_tokens(vocab)
        self.bos = _present(llama.llama_vocab_bos(vocab))
        self.eos = _present(llama.llama_vocab_eos(vocab))
        self.adds_bos: bool = llama.llama_vocab_get_add_bos(vocab)
        self.control: dict[str, int] = {}
        self.user_defined: dict[str, int] = {}
        control = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        for token in range(self.size):
            attributes = llama.llama_vocab_get_attr(vocab, token)
            if attributes & control:
                self.control[self.spelling(token)] = token
            elif attributes & llama.LLAMA_TOKEN_ATTR_USER_DEFINED:
                self.user_defined[self.spelling(token)] = token
        special = [*self.control.values(), *self.user_defined.values()]
        if self.eos is not None:
            special.append(self.eos)
        self.ends = frozenset(token for token in special if llama.llama_vocab_is_eog(vocab, token))

    def tokenize(self, text: str, *, parse_control: bool = False) -> list[int]:
        """Tokenises, always matching user-defined tokens. A long run can overflow the stack."""
        data = text.encode()
        tokens = (ctypes.c_int32 * (3 * len(data) + 4))()
        add_bos_and_eos = False
        count: int = llama.llama_tokenize(
            self._vocab, data, len(data), tokens, len(tokens), add_bos_and_eos, parse_control
        )
        return tokens[:count]

    def piece(self, token: int) -> bytes:
        size = 64
        spaces_to_strip = 0
        spell_control = True
        while True:
            buffer = ctypes.create_string_buffer(size)
            length: int = llama.llama_token_to_piece(
                self._vocab, token, buffer, size, spaces_to_strip, spell_control
            )
            if length >= 0:
                return buffer.raw[:length]
            size = -length  # the size that it needs

    def spelling(self, token: int | None) -> str:
        if token is None:
            return ""
        return self.piece(token).decode(errors="replace")


def _load_without_weights(source: Source, architecture: str) -> int:
    overrides = (llama.llama_model_kv_override * 2)()  # an empty entry ends the list
    overrides[0].tag = llama.LLAMA_KV_OVERRIDE_TYPE_STR
    overrides[0].key = b"general.architecture"
    overrides[0].value.val_str = architecture.encode()
    no_devices = (ctypes.c_void_p * 1)()
    params = llama.llama_model_default_params()
    params.vocab_only = True
    params.kv_overrides = overrides
    params.devices = ctypes.addressof(no_devices)
    params.split_mode = llama.LLAMA_SPLIT_MODE_NONE
    params.main_gpu = -1
    return load_model(
        held_parts(source),
        params,
        failure="cannot read the vocabulary of",
        advice="convert it again",
    )


def _present(token: int) -> int | None:
    return token if token >= 0 else None
