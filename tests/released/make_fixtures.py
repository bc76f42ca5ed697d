"""Stores what a user of one commit could have stored, in a folder named for that commit.

    python tests/released/make_fixtures.py COMMIT

Run it once for each release. Never make a folder again to please a test: users cannot remake their files either.
It unpacks the commit elsewhere, and does all the work in processes that import nbddp from there.
"""

import inspect
import io
import itertools
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
HELPERS = ("device", "first", "gather", "history", "local_rank", "log", "mean", "prepare", "rank", "shard", "sync")


def main(commit):
    folder = HERE / commit
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(
            ["git", "archive", commit, "nbddp"], cwd=HERE.parents[1], capture_output=True, check=True
        )
        subprocess.run(["tar", "x", "-C", source], input=archive.stdout, check=True)
        sys.path[:0] = [source, str(HERE.parent)]
        from released import specimens

        import nbddp

        assert nbddp.__file__.startswith(source)
        options = {"cwd": scratch, "env": specimens.environment(source), "check": True}
        (folder / "signatures.json").write_text(signatures())
        subprocess.run([*specimens.TORCHRUN, __file__, "--store", folder], **options)

        (book := Path(scratch, "every_construct.ipynb")).write_text(notebook())
        script = folder / "exported.py"
        subprocess.run([sys.executable, "-m", "nbddp", "export", book.name, "-f", "-o", script], **options)
        subprocess.run([*specimens.TORCHRUN, script], **options)
        (folder / "exported.json").write_text(Path(scratch, "work", "result.json").read_text() + "\n")


def signatures():
    import nbddp
    from nbddp import script

    lines = []
    for module in (nbddp, script):
        for name in module.__all__:
            parameters = inspect.signature(getattr(module, name)).parameters.values()
            rows = [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]
            lines.append(f'"{module.__name__}:{name}": {json.dumps(rows)}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def notebook():
    sources = (HERE / "every_construct.txt").read_text().split("\n----\n")
    cells = [{"cell_type": "markdown" if s.startswith("# ") else "code", "source": s} for s in sources]
    next(cell for cell in cells if "skipped" in cell["source"])["metadata"] = {"tags": ["skip-execution"]}
    return json.dumps({"cells": cells})


def store(folder):
    """On each of two ranks. Rank 0 stores the objects, and what this commit makes of them when it opens them."""
    import torch
    from released import specimens

    import nbddp

    files = {}
    for name, thing in itertools.chain(specimens.shared(), specimens.loaders(), specimens.models()):
        # Pickled one at a time, since some are in the middle of a loop.
        torch.save(thing, saved := io.BytesIO())
        files[name] = {"pickle": pickle.dumps(thing), "torch.save": saved.getvalue()}
    if nbddp.rank() == 0:
        helpers = {name: getattr(nbddp, name) for name in (*HELPERS, "world_size", "RankError")}
        (folder / "helpers.pickle").write_bytes(pickle.dumps(helpers))
        specimens.write(folder / "stored.zip", files)
    torch.distributed.barrier()
    on_two = nbddp.gather([specimens.use_all(folder / "stored.zip")])
    rank = nbddp.rank()
    torch.distributed.destroy_process_group()
    if rank == 0:
        del os.environ["RANK"]
        on_one = specimens.use_all(folder / "stored.zip")
        rows = [f'"{name}": {json.dumps([on_one[name], *(mine[name] for mine in on_two)])}' for name in on_one]
        (folder / "stored.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    store(Path(sys.argv[2])) if sys.argv[1] == "--store" else main(sys.argv[1])
