"""sentence-transformers. On a rank, arguments from a plain cell become what they would be if they were made there."""

from __future__ import annotations

from typing import Any

from nbddp._integrations.framework import Framework
from nbddp._integrations.hugging_face import transformers


def _drop_last(args: Any) -> None:
    """Its batch samplers leave ranks with different numbers of batches otherwise."""
    args.dataloader_drop_last = args.dataloader_drop_last or args.world_size > 1


_CLASSES = ("BaseTrainingArguments", "SentenceTransformerTrainingArguments")  # earlier releases have only the second

FRAMEWORK = Framework(kinds={f"sentence_transformers.{name}": transformers.arguments(_drop_last) for name in _CLASSES})
