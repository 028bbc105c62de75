from importlib.util import find_spec

import pytest

from tests.support.rpc import free_port
from tests.support.tools import missing


@pytest.fixture(scope="module")
def local_ray(request, tmp_path_factory):
    """Sets the environment for a Ray that talks to nothing beyond this machine."""
    if not find_spec("ray"):
        missing(request, "Ray is not installed; run scripts/environment ray")
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata services where it is, even with no statistics.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_ADDRESS", "local")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only, on Linux too
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Ray may still report that the statistics are off.
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://127.0.0.1:{free_port()}")
        yield
