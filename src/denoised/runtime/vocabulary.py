"""llama.cpp's tokeniser, loaded without the weights and without opening a GPU."""

import ctypes
import weakref

import llama_cpp

from denoised.runtime.gguf_file import Source, held_parts
from denoised.runtime.llama_model import load_model

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


class Vocabulary:
    def __init__(self, source: Source, architecture: str) -> None:
        """`architecture` is one that llama.cpp knows, and need not be the file's own."""
        overrides = (llama_cpp.llama_model_kv_override * 2)()
        overrides[0].tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR
        overrides[0].key = b"general.architecture"
        overrides[0].value.val_str = architecture.encode()  # type: ignore[union-attr]
        no_devices = (ctypes.c_void_p * 1)()
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        params.kv_overrides = overrides
        params.devices = ctypes.addressof(no_devices)
        params.split_mode = llama_cpp.LLAMA_SPLIT_MODE_NONE
        params.main_gpu = -1
        parts = held_parts(source)
        model = load_model(parts, params, "cannot read the vocabulary of", "convert it again")
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab  # it is a member of the model
        weakref.finalize(self, llama_cpp.llama_model_free, model).atexit = False
        self._vocab = vocab
        self.size = llama_cpp.llama_vocab_n_tokens(vocab)
        self.bos = _present(llama_cpp.llama_vocab_bos(vocab))
        self.eos = _present(llama_cpp.llama_vocab_eos(vocab))
        self.adds_bos = llama_cpp.llama_vocab_get_add_bos(vocab)
        self.control: dict[str, int] = {}
        self.user_defined: dict[str, int] = {}
        for token in range(self.size):
            attributes = llama_cpp.llama_vocab_get_attr(vocab, token)
            if attributes & _CONTROL:
                self.control[self.spelling(token)] = token
            elif attributes & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED:
                self.user_defined[self.spelling(token)] = token
        special = [*self.control.values(), *self.user_defined.values(), self.eos]
        self.ends = frozenset(
            token
            for token in special
            if token is not None and llama_cpp.llama_vocab_is_eog(vocab, token)
        )

    def tokenize(self, text: str, *, parse_control: bool = False) -> list[int]:
        """Tokenises, always matching user-defined tokens. A long run can overflow the stack."""
        data = text.encode()
        tokens = (llama_cpp.llama_token * (3 * len(data) + 4))()
        count = llama_cpp.llama_tokenize(
            self._vocab, data, len(data), tokens, len(tokens), False, parse_control
        )
        return tokens[:count]

    def piece(self, token: int) -> bytes:
        size = 64
        while True:
            buffer = ctypes.create_string_buffer(size)
            length = llama_cpp.llama_token_to_piece(self._vocab, token, buffer, size, 0, True)
            if length >= 0:
                return buffer.raw[:length]
            size = -length

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self.piece(token).decode(errors="replace")


def _present(token: int) -> int | None:
    return token if token >= 0 else None
