"""Averaging gradients once they are complete, for the backward passes that DDP's reducer does not serve. On ranks.

It needs no foresight of which parameters a pass reaches, and averaging twice changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from nbddp._training import world

_BUCKET_BYTES = 64 << 20  # bounds the extra memory


def average_gradients(parameters: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    """Replace each `.grad` by its mean over ranks. One that is None counts as zero, and stays None if all are."""
    if not parameters:
        return
    on_cpu = group is dist.group.WORLD  # reading the answer from a GPU would wait for the whole backward pass
    # The ranks first agree on which gradients exist and which are dense, so that all run the same collectives.
    flags = [[p.grad is not None, p.grad is not None and not p.grad.is_sparse] for p in parameters]
    counts = torch.tensor(flags, dtype=torch.int32, device="cpu" if on_cpu else parameters[0].device)
    dist.all_reduce(counts, group=world.cpu_group() if on_cpu else group)

    dense = []
    for parameter, (anywhere, dense_anywhere) in zip(parameters, counts.tolist(), strict=True):
        if not anywhere:
            continue
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if not dense_anywhere:
            parameter.grad = _sparse_mean(grad, group)
            continue
        if grad.is_sparse or 0 in grad.stride():  # `autograd.grad` may return an expanded tensor
            grad = grad.to_dense().contiguous()
        parameter.grad = grad
        dense.append(grad.data)  # under `create_graph=True` the value changes and the graph stays this rank's
    for bucket in _buckets(dense):
        flat = torch.cat([grad.reshape(-1) for grad in bucket]).div_(group.size())
        dist.all_reduce(flat, group=group)
        for grad, mean in zip(bucket, flat.split([grad.numel() for grad in bucket]), strict=True):
            grad.copy_(mean.view(grad.shape))


def weighed(grad: torch.Tensor, weight: float) -> torch.Tensor:
    """`grad * weight` in value. Its own derivative is left unweighted: that is weighed when it reaches a parameter."""
    if grad.requires_grad:
        return grad + grad.detach() * (weight - 1)
    return grad * weight if weight else torch.zeros_like(grad)  # a stand-in's inf or nan must not get through


def _sparse_mean(grad: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """NCCL carries no sparse tensors. The rows that any rank touched stay the only ones present."""
    whole, touched = grad.detach().to_dense() / group.size(), torch.zeros(len(grad), device=grad.device)
    if grad.is_sparse:
        touched[grad.coalesce().indices()[0]] = 1
    dist.all_reduce(whole, group=group)
    dist.all_reduce(touched, group=group)
    rows = touched.nonzero().T
    return torch.sparse_coo_tensor(rows, whole[rows[0]], whole.shape, check_invariants=False)


def _buckets(grads: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    filling: dict[object, tuple[list[torch.Tensor], int]] = {}
    for grad in grads:
        bucket, size = filling.pop((grad.dtype, grad.device), ([], 0))
        bucket.append(grad)
        if size + grad.nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[grad.dtype, grad.device] = bucket, size + grad.nbytes
    yield from (bucket for bucket, _ in filling.values())
