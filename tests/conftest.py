import sys

import pytest
from hypothesis import HealthCheck, settings
from support import cli, free_port, prepare_environment, serving

pytest_plugins = ["object_store"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

prepare_environment()


@pytest.fixture(autouse=True)
def own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder, and its own temporary folder for staging."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("t")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr("tempfile.tempdir", None)


@pytest.fixture(autouse=True)
def nothing_compiled():
    """A capture reports the compilations of its whole process, so an earlier test's must not count."""
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        dynamo.clear_compilation_metrics()


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's output folder, and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    return folder, cli("demo", "--output", folder).stdout


@pytest.fixture
def tensorboard():
    """Starts plain `tensorboard --logdir`, and returns its address."""
    with serving() as start:

        def launch(logdir):
            port = free_port()
            start(["-m", "tensorboard.main", "--logdir", logdir, "--host", "127.0.0.1", "--port", port], port)
            return f"http://127.0.0.1:{port}"

        yield launch
