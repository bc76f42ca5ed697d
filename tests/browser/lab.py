"""A private JupyterLab on loopback, and a notebook in it that Playwright drives as a person would."""

import json
import os
import re
import secrets
import subprocess
import sys
import textwrap
import time
import uuid

import nbformat
import psutil

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 60_000


class Server:
    def __init__(self, folder):
        self.root = folder / "notebooks"
        self.root.mkdir()
        self.token = secrets.token_hex(16)
        self._log = folder / "server.log"
        # With this setting the theme follows the browser's colour scheme, which a test can emulate.
        self._set(folder, "apputils-extension/themes", {"adaptive-theme": True})
        self._set(folder, "apputils-extension/notification", {"fetchNews": "false", "checkForUpdates": False})
        homes = ["JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME", "JUPYTERLAB_SETTINGS", "JUPYTERLAB_WORKSPACES"]
        env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        env |= {f"{name}_DIR": str(folder / name) for name in homes}
        env |= {"IPYTHONDIR": str(folder / "ipython"), "CUDA_VISIBLE_DEVICES": "", "JUPYTER_TOKEN": self.token}
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
            f"--ServerApp.root_dir={self.root}",
            "--LabApp.extension_manager=readonly",
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "jupyterlab", *options]
            self._process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            self.url = self._wait_for_address(folder / "JUPYTER_RUNTIME")
        except BaseException:
            self.close()
            raise

    @staticmethod
    def _set(folder, plugin, settings):
        path = folder / "JUPYTERLAB_SETTINGS" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))

    def _wait_for_address(self, runtime):
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while "is running at" not in self._log.read_text():
            assert self._process.poll() is None and time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.1)
        return f"http://127.0.0.1:{json.loads(next(runtime.glob('jpserver-*.json')).read_text())['port']}"

    def close(self):
        """Stop the server, and return the processes under it that outlived it."""
        if self._process.poll() is not None:
            return []
        family = psutil.Process(self._process.pid).children(recursive=True)
        self._process.terminate()
        _, alive = psutil.wait_procs([psutil.Process(self._process.pid), *family], timeout=20)
        alive = [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
        commands = [process.cmdline() for process in alive]
        for process in alive:
            process.kill()
        self._process.wait()
        return [*commands, self._log.read_text()[-3000:]] if alive else []


class Notebook:
    def __init__(self, server, page, sources):
        self.server, self.page = server, page
        self.path = server.root / f"{uuid.uuid4().hex[:8]}.ipynb"
        cells = [nbformat.v4.new_code_cell(textwrap.dedent(source).strip("\n")) for source in sources]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.path)
        page.set_default_timeout(PATIENCE_MS)
        self.open(self.path.name)

    def open(self, name):
        """Load the page anew, in a workspace that remembers nothing."""
        self.page.goto(f"{self.server.url}/lab/workspaces/{uuid.uuid4().hex}/tree/{name}?token={self.server.token}")
        self.page.locator("#jp-main-statusbar").get_by_text(re.compile(r"Python.*\| Idle")).wait_for()
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
        if self.page.locator("#filebrowser").is_visible():
            self.page.keyboard.press("Control+b")

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def start(self, index):
        """Run a cell, and return its output area."""
        self.cell(index).locator(".cm-content").click()
        self.page.keyboard.press("Control+Enter")
        return self.cell(index).locator(".jp-OutputArea")

    def wait(self, index):
        self.cell(index).locator(".jp-InputPrompt").get_by_text(re.compile(r"\d")).wait_for()

    def run(self, index):
        output = self.start(index)
        self.wait(index)
        return output

    def press_stop(self):
        self.page.locator(".jp-NotebookPanel-toolbar [data-command='notebook:interrupt-kernel']").click()

    def save(self):
        with self.page.expect_response(lambda r: r.request.method == "PUT" and "/api/contents/" in r.url):
            self.page.keyboard.press("Control+s")
        return nbformat.read(self.path, 4)

    def touch(self, name):
        """Make a file that a running cell is waiting for."""
        (self.server.root / name).touch()

    def close(self):
        """Shut the kernels down, so that their ranks do not pile up over a session."""
        api, headers = f"{self.server.url}/api/sessions", {"Authorization": f"token {self.server.token}"}
        for session in self.page.request.get(api, headers=headers).json():
            self.page.request.delete(f"{api}/{session['id']}", headers=headers)
