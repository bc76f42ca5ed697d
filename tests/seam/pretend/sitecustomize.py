"""On the path of a pool's processes, this gives them a pretend CUDA: four GPUs, and an NCCL that is really gloo.

Tensors stay on the CPU. Each call is appended to the file that PRETEND_LOG names, after the caller's rank.
"""

import os
import sys
import types


def note(text):
    with open(os.environ["PRETEND_LOG"], "a") as log:
        print(os.environ.get("RANK", "server"), text, file=log)


def pretend():
    import torch
    import torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d

    init, abort, ones, available = (
        c10d.init_process_group,
        c10d._abort_process_group,
        torch.ones,
        dist.is_backend_available,
    )
    backend_of, asked_for = dist.get_backend, []

    def init_process_group(backend, device_id=None, **options):
        note(f"init {backend} {device_id} p2p_disable={os.environ.get('NCCL_P2P_DISABLE')}")
        if os.environ.get("NCCL_PRETEND") == "broken" or (
            os.environ.get("NCCL_PRETEND") == "broken p2p" and not os.environ.get("NCCL_P2P_DISABLE")
        ):
            raise RuntimeError("NCCL error: unhandled system error")
        asked_for[:] = [backend]
        init("gloo", **options)

    c10d.init_process_group = init_process_group
    c10d._abort_process_group = lambda: (note("abort"), abort())
    dist.get_backend = lambda group=None: asked_for[0] if group in (None, dist.group.WORLD) else backend_of(group)
    dist.is_backend_available = lambda name: name == "nccl" or available(name)
    torch.ones = lambda *size, device=None, **options: ones(*size, **options)
    torch.backends.cuda.is_built = lambda: True
    torch.cuda.device_count = lambda: len(torch.cuda._parse_visible_devices()[:4])
    torch.cuda.set_device = lambda device: note(f"set_device {device}")
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid="")
    torch.cuda.synchronize = lambda device: note(f"synchronize {device}")
    torch.cuda.default_generators = [torch.Generator() for _ in range(4)]


if any("nbddp._worker" in argument for argument in sys.orig_argv):
    pretend()
