import shutil

import pytest
from browser.lab import CHROMIUM_FLAGS, Notebook, Server

SETUP = """
    %load_ext nbddp
    import os, time, torch, torch.distributed as dist, nbddp

    def wait_for(name):
        while not os.path.exists(name):
            time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def chromium():
    sync_api = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("chromium is not on PATH")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def server(chromium, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("lab"))
    yield server
    assert not (left := server.close()), "\n".join(map(str, left))


@pytest.fixture
def lab(chromium, server):
    """Opens a notebook of the given cells, which are numbered from 1, and runs the set-up cell before them."""
    page, opened = chromium.new_page(viewport={"width": 1250, "height": 1100}), []

    def open_(*sources):
        opened.append(notebook := Notebook(server, page, [SETUP, *sources]))
        notebook.run(0)
        return notebook

    yield open_
    for notebook in opened:
        notebook.close()
    page.close()
