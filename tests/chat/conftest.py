import pytest

from denoised.chat.tokenizer import Tokenizer
from denoised.runtime.vocabulary import Vocabulary
from harness.ggufs.tiny import write_masked


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """One token a byte, with markers of both kinds, and the pattern that LLaDA uses."""
    path = tmp_path_factory.mktemp("vocabulary") / "m.gguf"
    write_masked(path, pre="bailingmoe", user_defined=["<|call>", "<table>"])
    return Tokenizer(Vocabulary(path, "llada"))
