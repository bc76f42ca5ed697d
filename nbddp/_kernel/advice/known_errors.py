"""The well-known errors of distributed training, each with its remedy in a sentence."""

from __future__ import annotations

import re
import signal

from nbddp._protocol.messages import Exited, Wait
from nbddp._training.guards.evidence import OWN_LOSS

SAME_COLLECTIVES = (
    "Every rank must make the same collectives, in the same order, with the same root and shapes; --strict checks."
)
_EVERY_RANK = "Every rank of the group must make this call. Move it out of `if rank == ...`; even out loops."
_REMEDIES = {
    r"device-side assert": (
        "A GPU kernel was given a bad value, most often a label or an index that is out of range. CUDA reports that "
        "late, so the line above may be a later one: %env CUDA_LAUNCH_BLOCKING=1, or --devices cpu, finds the real one."
    ),
    r"Expected to have finished reduction": (
        "Some parameters got no gradient in the step before{names}. Use them in the loss, freeze them, or wrap with "
        "find_unused_parameters=True."
    ),
    r"marked as ready twice|mark a variable ready only once": (
        "A parameter got its gradient twice in one step. Use it only inside forward(), and checkpoint with "
        "use_reentrant=False; or wrap with static_graph=True."
    ),
    r"CUDA out of memory|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED": (
        "The GPU is full. Lower the batch size, `del` the tensors that you no longer need, and keep the notebook's "
        "own copy of the model on the CPU."
    ),
    r"insufficient shared memory|/dev/shm|shared memory ?\(shm\)|unable to \w+ .*</?torch_|Bus error": (
        "/dev/shm is probably full: loader workers and NCCL pass data through it. Lower num_workers, or make it larger "
        "(docker run --shm-size=8g)."
    ),
    r"(?s)cuda:(\d+).*cuda:(?!\1\b)\d+|Duplicate GPU detected|not on device passed to init_process_group": (
        "A tensor is on another rank's GPU. Use `device`, which is this rank's own, in place of \"cuda:0\" or .cuda(0)."
    ),
    r"No backend type associated with device type cpu|Tensors must be CUDA and dense": (
        "NCCL carries only GPU tensors. Move this one with .to(device), or use nbddp.gather or nbddp.mean, which take "
        "CPU values."
    ),
    r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match": (
        "The ranks gave one collective tensors of different sizes, or made different collectives: a mismatch. "
        f"%%ddp --strict names the call. {OWN_LOSS}"
    ),
}


def for_error(text: str, hint: str = "") -> str:
    remedy = next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, text)), "")
    if "{names}" in remedy:
        return remedy.replace("{names}", f": {hint}" if hint else "")
    return f"{hint} {remedy}".strip()


def for_exit(exited: Exited) -> str:
    if exited.out_of_memory:
        return "Use less host memory: fewer ranks or loader workers, or nbddp.share."
    return for_error("Bus error" if exited.code == -signal.SIGBUS else exited.last_output)


def for_deadlock(cause: str, waits: list[Wait], prepared_loop: bool) -> str:
    """`prepared_loop`: the cell iterated a prepared loader, which gives every rank as many batches."""
    purposes = {wait.detail for wait in waits}
    if cause == "left out":
        return "With --on, the other ranks do not run the cell. Leave collectives and DDP wrappers out of it."
    in_step = "gradients" in purposes or ("training" in purposes and cause == "ended")
    if prepared_loop and (in_step or cause in ("ended", "mismatch")):
        certainly = "One rank left the loop, or skipped a step," if in_step else "One rank may have left the loop"
        return f"{certainly} while another went on. {OWN_LOSS} {_EVERY_RANK * (not in_step)}".strip()
    if "forward" in purposes and "gradients" not in purposes:
        return (
            "A DDP model's forward pass talks to every rank. To evaluate on one rank, call its .module, or wrap it "
            f"with nbddp.prepare. In training, give every rank the same number of batches. {OWN_LOSS}"
        )
    if in_step:
        return (
            "The ranks probably have uneven numbers of batches, or only some call backward(). Split the loader with "
            f"nbddp.prepare, or train inside `with net.join():`. Or one rank left the loop. {OWN_LOSS}"
        )
    if all(wait.operation in ("send", "recv") for wait in waits):
        return (
            "Each recv needs a send from that peer with the same tag. Let one side send first, or use isend and irecv."
        )
    if any(wait.operation == "new_group" for wait in waits):
        return "Every rank must call new_group, in the same order, even the ranks that are not members."
    if cause == "ended":
        return f"{_EVERY_RANK} {OWN_LOSS}"
    return SAME_COLLECTIVES
