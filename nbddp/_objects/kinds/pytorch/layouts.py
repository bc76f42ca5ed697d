"""Where a tensor's elements lie in its storage. Runs wherever tensors are scanned or patched."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from nbddp._compat.pytorch import copying


class Layout(NamedTuple):
    storage: Any
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool
    negative: bool

    @classmethod
    def of(cls, t: torch.Tensor) -> Layout:
        offset = int(t.storage_offset())
        return cls(t.untyped_storage(), t.dtype, offset, tuple(t.shape), t.stride(), t.is_conj(), t.is_neg())

    def tensor(self) -> torch.Tensor:
        t = torch.empty(0, dtype=self.dtype, device=self.storage.device)
        t.set_(self.storage, self.offset, self.shape, self.strides)
        t = t.conj() if self.conjugate else t
        return copying.negated_view(t) if self.negative else t
