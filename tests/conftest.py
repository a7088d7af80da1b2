"""Stores, buckets and an environment that no setting of the user's reaches. See testbed."""

import gc
import hashlib
import logging
import multiprocessing.util
import os
import shutil
import signal
import sys
import tempfile

import pytest

from testbed import stores
from testbed.engine import engine_environment
from testbed.process import SETTINGS_PREFIXES
from testbed.relay import Relay

STORE_FIXTURES = ("store", "minio", "seaweedfs", "moto")


def pytest_addoption(parser):
    parser.addoption(
        "--skipped-for-programs",
        action="store_true",
        help="Run only the tests that earlier runs skipped because a program was not installed.",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("skipped_for_programs"):
        items[:] = [item for item in items if _note_of(item).exists()]


def _note_of(item):
    return item.config.cache.mkdir("lacked-a-program") / hashlib.sha256(item.nodeid.encode()).hexdigest()


def pytest_configure(config):
    """All temporary files of the run, vLLM's and the stores' too, go into one folder that ends with it."""
    # A shell's background job ignores SIGINT, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not hasattr(config, "workerinput"):  # The workers of pytest-xdist inherit it.
        scratch = tempfile.mkdtemp(prefix="t")
        # At exit, and after multiprocessing has removed its own folder in it.
        multiprocessing.util.Finalize(None, shutil.rmtree, (scratch, True), exitpriority=-101)
        os.chmod(scratch, 0o1777)  # Some tests run the product under other UIDs.
        os.environ["TMPDIR"] = tempfile.tempdir = scratch


def pytest_runtest_logstart():
    """Collect garbage only between tests.

    A collection stops this process, with its relays and mocks, for up to a second. A client with a short
    timeout takes that for a stalled store.
    """
    gc.disable()
    gc.collect()
    gc.freeze()  # Or each collection would go through all of vLLM and torch again.


@pytest.fixture(scope="session", autouse=True)
def _no_user_settings(tmp_path_factory):
    """For the whole session, so that it also covers fixtures that outlive a test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith((*SETTINGS_PREFIXES, "XDG_")):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def home(tmp_path_factory):
    """An empty HOME, and so no AWS profile. Whatever the test does to os.environ is undone."""
    before = dict(os.environ)
    directory = tmp_path_factory.mktemp("home")
    os.environ["HOME"] = str(directory)
    yield directory
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def _library_log(caplog):
    """Ask for the library's events, as a host program would. A failed test shows them too."""
    caplog.set_level(logging.INFO, "modelstage")


@pytest.fixture(autouse=True)
def _no_earlier_engines():
    """`lora_request` holds an adapter to every engine of its process."""
    if api := sys.modules.get("modelstage_vllm.api"):
        api._engines.clear()


@pytest.fixture
def setenv(monkeypatch):
    """setenv(relay.env) sets variables for product code that runs inside the test's own process."""

    def setenv(env):
        for name, value in env.items():
            monkeypatch.setenv(name, str(value))

    return setenv


@pytest.fixture(scope="session")
def moto():
    with stores.moto_server() as store:
        yield store


@pytest.fixture(scope="session")
def minio():
    with stores.minio_server() as store:
        yield store


@pytest.fixture(scope="session")
def seaweedfs():
    with stores.seaweedfs_server() as store:
        yield store


@pytest.fixture(params=["moto", "minio"])
def store(request):
    """Runs the test once on each."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def default_store(request):
    """MinIO where it is installed, else moto."""
    return request.getfixturevalue("minio" if stores.is_installed("minio") else "moto")


@pytest.fixture
def bucket(request):
    """An empty bucket in the store that the test also asks for, else in `default_store`."""
    name = next((name for name in STORE_FIXTURES if name in request.fixturenames), "default_store")
    return request.getfixturevalue(name).bucket()


@pytest.fixture
def relay(bucket):
    """A relay before `bucket`'s store."""
    with Relay(bucket.store) as relay:
        yield relay


@pytest.fixture(scope="session")
def engine_env(tmp_path_factory):
    """The variables for a real engine. Its starts share vLLM's cache, which saves each over ten seconds."""
    cache = os.environ.get("TEST_VLLM_CACHE") or str(tmp_path_factory.mktemp("vllm-cache"))
    return engine_environment() | {"VLLM_CACHE_ROOT": cache}


def _refuse_skip(report):
    """In CI, a skip means that something went untested, unless `make test-programs` makes up for it."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped in CI: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(stores.MissingProgramError):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, str(call.excinfo.value))
        if not item.config.getoption("skipped_for_programs"):
            _note_of(item).touch()
            return report
    return _refuse_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))
