"""The training helpers. They work alike on a rank, in a plain cell and under torchrun.

On any number of ranks, a prepared model and loader train as they would in one process. What one rank cannot do is an
error on all of them, and never a hang. Low to high: `world`, `pytrees`, `batch_shares`, `collectives`, then `data`,
`model` and `guards`, which do not know each other, then `prepare` and `cell_boundary`.
"""
