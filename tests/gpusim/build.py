"""Compiles the stand-in libraries for this interpreter's torch, once, into a cache folder."""

import fcntl
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMPILER = os.environ.get("CXX", "g++")
FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-Wall"]


def find_torch() -> Path:
    """Without importing it, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or not (Path(spec.origin).parent / "lib/libtorch_cuda.so").exists():
        sys.exit(f"gpusim: {sys.executable} has no CUDA build of torch. Name another Python in $PYTHON.")
    return Path(spec.origin).parent


def with_headers(source: Path) -> bytes:
    text = source.read_text()
    return text.encode() + b"".join(with_headers(HERE / name) for name in re.findall(r'#include "(.+)"', text))


def digest(torch: Path, sources: list[Path]) -> str:
    parts = [" ".join([COMPILER, *FLAGS]).encode(), (torch / "version.py").read_bytes(), *map(with_headers, sources)]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def call_compiler(*arguments: object, output: Path) -> None:
    """An output appears whole or not at all, so a build that was killed is simply resumed."""
    partial = output.with_suffix(".partial")
    if subprocess.run([COMPILER, *map(str, arguments), "-o", partial], stdout=sys.stderr).returncode:
        sys.exit(f"gpusim: could not build {output.name}")
    partial.rename(output)


def compile_one(source: Path, torch: Path, cache: Path) -> Path:
    output = cache / "objects" / f"{source.stem}-{digest(torch, [source])}.o"
    if not output.exists():
        packages = torch.parent
        # NVIDIA's wheels lack the crt/ headers that their own headers include. Triton's wheel has them.
        headers = [torch / "include", *packages.glob("nvidia/*/include"), packages / "triton/backends/nvidia/include"]
        level = "-O0" if source.parent.name == "aten" else "-O1"  # torch's headers are slow to optimise
        includes = [f"-I{HERE}", *(f"-isystem{path}" for path in headers)]
        call_compiler(*FLAGS, level, *includes, "-c", source, output=output)
    return output


def build() -> Path:
    """The folder that holds the libraries."""
    torch, sources = find_torch(), sorted(HERE.glob("*/*.cpp"))
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpusim")
    cache = Path(os.environ.get("GPUSIM_CACHE") or default).resolve()
    folder = cache / digest(torch, sources)
    preloaded = folder / "libgpusim.so"  # made last: its presence means that all is built
    if preloaded.exists():
        return folder
    for needed in (cache / "objects", folder):
        needed.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if preloaded.exists():
            return folder
        print(f"gpusim: building into {folder}, which takes a minute or two", file=sys.stderr)
        with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
            objects = dict(
                zip(sources, pool.map(lambda source: compile_one(source, torch, cache), sources), strict=True)
            )
        aten = [objects.pop(source) for source in sources if source.parent.name == "aten"]
        # No run path: this library is opened only in a process that has loaded torch's already.
        needs = [f"-L{torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
        call_compiler("-shared", *aten, *needs, output=folder / "libgpusim_aten.so")
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(preloaded.name)
        call_compiler("-shared", *objects.values(), "-pthread", "-ldl", output=preloaded)
    return folder
