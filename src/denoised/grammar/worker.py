"""Compiles one grammar, from standard input to standard output."""

import pickle
import sys

from denoised.errors import InvalidRequest
from denoised.grammar.composing import compose

_LONGEST_DETAIL = 600

if __name__ == "__main__":
    try:
        result: object = compose(*pickle.load(sys.stdin.buffer))
    except InvalidRequest as error:
        error.detail = " ".join(error.detail.replace("<non-verbose/>", "").split())[
            :_LONGEST_DETAIL
        ]
        result = error
    pickle.dump(result, sys.stdout.buffer)
