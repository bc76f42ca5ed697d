"""Refuses nodes that cannot work with this notebook, from what they say of themselves. Pure; runs in the kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

import msgspec

from nbddp._errors import NbddpError


class Survey(msgspec.Struct):
    """What `nbddp._node.bootstrap.survey` finds."""

    hostname: str
    executable: str
    python: str
    packages: dict[str, str | None]
    protocol: str
    network: str
    address: str
    visible: str | None


def names(surveys: Mapping[int, Survey], taken: Collection[str]) -> dict[int, str]:
    """A node goes by its host's name, with its index if that is not enough."""
    counts = Counter([*(survey.hostname for survey in surveys.values()), *(name.split("/")[0] for name in taken)])
    return {index: s.hostname + (f"/{index}" if counts[s.hostname] > 1 else "") for index, s in surveys.items()}


def check_software(here: Survey, nodes: Mapping[str, Survey]) -> None:
    if faults := [f"{name} {fault}" for name, node in nodes.items() if (fault := _fault(here, node))]:
        raise NbddpError("\n".join(["No ranks were started, because the nodes do not match the notebook:", *faults]))


def _fault(here: Survey, node: Survey) -> str:
    if node.python != here.python:
        return f"has Python {node.python} ({node.executable}), and the notebook {here.python}. Use one version on all."
    for package, version in node.packages.items():
        wanted = _release(here.packages[package])
        pin = "" if package == "cryptography" else f"=={wanted}"
        what = "PATH_TO_NBDDP, with a copy of the notebook's" if package == "nbddp" else package + pin
        install = f"Run there: {node.executable} -m pip install {what}"
        if version is None:
            return f"does not have {package} installed. {install}"
        if pin and _release(version) != wanted:
            return f"has {package} version {version}, and the notebook {here.packages[package]}. {install}"
    if node.protocol != here.protocol:
        return f"has another build of nbddp version {node.packages['nbddp']} than the notebook. Install the same one."
    return ""


def _release(version: str | None) -> str:
    """The kernel's machine may have torch's CPU build, and the nodes a CUDA one."""
    return (version or "").partition("+")[0]


def check_own_gpus(nodes: Mapping[str, Survey]) -> None:
    seen: dict[tuple[str, str | None], str] = {}
    for name, node in nodes.items():
        if (other := seen.setdefault((node.network, node.visible), name)) != name:
            raise NbddpError(
                f"{other} and {name} are one machine and see the same GPUs, which NCCL cannot share. Start one engine "
                "for each machine, or give each its own CUDA_VISIBLE_DEVICES."
            )
