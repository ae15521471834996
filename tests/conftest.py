import os

import pytest
from hypothesis import settings
from support import SMALL_MODEL

pytest_plugins = ["servers"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """Keeps the user's own settings and pools out of the tests."""
    home = tmp_path_factory.mktemp("home")
    (home / "cache").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("UNTUNED_")]:
            if not name.startswith("UNTUNED_TEST_"):
                patch.delenv(name)
        patch.setenv("UNTUNED_HOME", str(home))
        yield home


@pytest.fixture
def home(shared_home, tmp_path, monkeypatch):
    """Pools and settings of the test's own, over the session's cache."""
    own = tmp_path / "home"
    own.mkdir()
    (own / "cache").symlink_to(shared_home / "cache")
    monkeypatch.setenv("UNTUNED_HOME", str(own))
    return own


@pytest.fixture
def cold_home(tmp_path, monkeypatch):
    """A home with nothing in it, not even a cache."""
    monkeypatch.setenv("UNTUNED_HOME", str(tmp_path / "cold"))
    return tmp_path / "cold"


@pytest.fixture(scope="session")
def assistant(shared_home):
    """The real small model on the starter pool. Do not edit its pool."""
    from untuned import Assistant

    with Assistant(SMALL_MODEL, engine="onnx") as shared:
        yield shared
