"""What plain cells do to libraries holds on the ranks, and what libraries do to themselves is left alone."""

import textwrap

import pytest

LIBRARY = """
import functools, threading, torch
SCALE, _MODE, _handle, _calls, _squares, REGISTRY, PLUGINS = 1, "slow", None, 0, {}, {}, []
class Options:
    def __init__(self): self.depth = 1
options = Options()
class Layer:
    def run(self): return 1
_stock = Layer.run
def set_mode(mode):
    global _MODE
    _MODE = mode
def set_scale(scale):
    global SCALE
    SCALE = scale
def deepen(): options.depth = 5
def register(name): return lambda function: REGISTRY.setdefault(name, function)
def wrap():
    Layer.run = functools.wraps(_stock)(lambda self: _stock(self) + 10)
def unwrap(): Layer.run = _stock
def patch_lazily():
    import {name}_lazy
    {name}_lazy.Late.run = lambda self: "patched"
def patch_with_a_lock():
    lock = threading.Lock()
    Layer.run = lambda self: lock.locked()
def work(n):
    global _handle, _calls
    if _handle is None: _handle = threading.Lock()
    _calls += 1
    return _squares.setdefault(n, n * n)
"""


@pytest.fixture
def install(nb, request):
    """Puts a module where the notebook takes it for an installed one. A shared kernel needs a new name each time."""
    (folder := nb.cwd / "site-packages").mkdir()
    nb.run("import sys; sys.path.append(os.path.abspath('site-packages'))")

    def install_(source, suffix=""):
        name = "lib_" + "".join(filter(str.isalnum, nb.cwd.name))
        (folder / f"{name}{suffix}.py").write_text(textwrap.dedent(source).replace("{name}", name))
        return name + suffix

    yield install_
    nb.run("for name in [name for name in sys.modules if name.startswith('lib_')]: del sys.modules[name]")
    nb.run("%reload_ext nbddp")


@pytest.fixture
def lib(nb, install):
    install("class Late:\n    def run(self): return 'stock'", "_lazy")
    return install(LIBRARY)


@pytest.mark.parametrize(
    ("change", "look", "expected"),
    [
        ("lib.set_mode('fast')", "lib._MODE", "fast"),
        ("lib.set_scale(3)", "lib.SCALE", 3),
        ("lib.deepen()", "lib.options.depth", 5),
        ("k = 4; lib.register('mine')(lambda: k)", "lib.REGISTRY['mine']()", 4),
        ("lib.PLUGINS.append(abs)", "lib.PLUGINS[0](-2)", 2),
        ("lib.wrap()", "lib.Layer().run()", 11),
        ("lib.patch_lazily()", "__import__(lib.__name__ + '_lazy').Late().run()", "patched"),
    ],
)
def test_a_change_in_the_cell_that_imports_the_library_holds_through_a_restart(nb, lib, change, look, expected):
    nb.run(f"import {lib} as lib; {change}")
    for _ in range(2):
        assert nb.run("%%ddp\npass").said == ""
        assert nb.on_ranks(look) == [expected] * 2
        nb.run("%ddp restart")


def test_a_patch_that_is_taken_back_is_taken_back_on_the_ranks(nb, lib):
    nb.run(f"import {lib} as lib")
    for call, expected in [("wrap", 11), ("unwrap", 1), ("wrap", 11)]:
        nb.run(f"lib.{call}()")
        assert nb.on_ranks("lib.Layer().run()") == [expected] * 2


def test_caches_counters_and_handles_stay_each_processes_own(nb, lib):
    nb.run(f"import {lib} as lib; lib.work(3)")
    assert nb.run("%%ddp\npass").said == ""
    assert nb.on_ranks("lib._handle, lib._calls, lib._squares") == [(None, 0, {})] * 2


def test_a_patch_that_cannot_follow_is_named_once(nb, lib):
    nb.run(f"import {lib} as lib; lib.patch_with_a_lock()")
    assert f"`{lib}.Layer.run`" in nb.run("%%ddp\npass").notices
    assert nb.run("%%ddp\npass").notices == ""


def test_ranks_import_what_the_notebook_has_in_its_order_and_in_silence(nb, install, lib):
    patcher = f"import {lib}, warnings; print('banner'); warnings.warn('old'); {lib}.PLUGINS.append(__name__[-1])"
    second, first = install(patcher, "_a"), install(patcher, "_b")
    nb.run(f"import {lib} as lib, {first}, {second}")
    assert nb.run("%%ddp\npass").said == ""
    assert nb.on_ranks("lib.PLUGINS") == [["b", "a"]] * 2


def test_a_warning_and_an_error_of_an_import_name_the_cell_and_none_of_nbddps_frames(nb, install):
    old = install("import warnings; warnings.warn('old', DeprecationWarning, stacklevel=2)", "_old")
    assert f"import {old}" in nb.run(f"import {old}").said
    assert "import_hooks" not in nb.fail(f"import {install('1 / 0', '_broken')}").text


def test_a_global_hook_fills_the_notebooks_list_until_it_is_removed(nb):
    nb.run("calls = []; handle = nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1))")
    nb.run("%%ddp\nnn.ReLU()(torch.ones(1));")
    nb.run("handle.remove()")
    nb.run("%%ddp\nnn.ReLU()(torch.ones(1));")
    assert nb.value("calls") == [1]


def test_settings_of_torch_pandas_and_the_process(open_notebook):
    nb = open_notebook()
    nb.run("""
        import logging, sys, pandas as pd, tqdm
        class Config: pass
        torch.save(Config(), "config.pt"); torch.serialization.add_safe_globals([Config])
        torch.hub.set_dir("hub"); torch.multiprocessing.set_sharing_strategy("file_system")
        tqdm.tqdm.pandas(disable=True); logging.getLogger("torch.fx").setLevel(15); sys.argv = ["a.py", "--lr", "2"]
    """)
    looks = """(
        type(torch.load("config.pt")) is Config, torch.hub.get_dir(), torch.multiprocessing.get_sharing_strategy(),
        pd.Series([-1]).progress_apply(abs).tolist(), logging.getLogger("torch.fx").level, sys.argv)"""
    assert nb.on_ranks(" ".join(looks.split())) == [(True, "hub", "file_system", [1], 15, ["a.py", "--lr", "2"])] * 2


def test_the_notebooks_own_patch_follows_although_nbddp_was_loaded_later(open_notebook):
    nb = open_notebook(extension=False)
    nb.run("setattr(nn.GELU, 'forward', lambda self, x: 7)")
    nb.run("%load_ext nbddp")
    assert nb.on_ranks("nn.GELU()(0)") == [7, 7]


def test_ranks_follow_a_directory_that_was_replaced_under_its_path(nb):
    nb.run("os.mkdir('run'); os.chdir('run')")
    nb.run("%%ddp\npass")
    nb.run("os.chdir('..'); os.rename('run', 'old'); os.mkdir('run'); os.chdir('run')")
    assert nb.on_ranks("os.path.basename(os.getcwd())") == ["run", "run"]
