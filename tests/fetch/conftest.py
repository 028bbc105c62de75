from contextlib import contextmanager

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.hub import stand_in_hub


@pytest.fixture
def hub_here(tmp_path, monkeypatch):
    """Gives a stand-in hub for this process. The library has read its variables already."""

    @contextmanager
    def start(repositories, **faults):
        with stand_in_hub(repositories, **faults) as (url, fetched):
            template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr(constants, "ENDPOINT", url)
            monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
            monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
            # If the library stops reading these, no test may go on to the real hub.
            assert huggingface_hub.HfApi().endpoint == url
            assert huggingface_hub.hf_hub_url("org/x", "x.gguf").startswith(url)
            yield fetched

    return start
