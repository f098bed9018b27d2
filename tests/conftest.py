import os
import shutil

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads

import pytest
from hypothesis import settings

from worldreps.job import plan
from worldreps.pretraining import pretrain
from worldreps.world import real_world

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLDREPS_RUNS", str(tmp_path / "runs"))


@pytest.fixture
def chromium():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--enable-unsafe-swiftshader"])


@pytest.fixture(scope="session")
def world():
    return real_world(200)


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    return pretrain(plan("smoke"), tmp_path_factory.mktemp("runs"), progress=False)
