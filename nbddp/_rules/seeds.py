"""The rule for random seeds. Pure: it touches no generator."""

import xxhash


def gpu_seed(torch_seed: int, rank: int) -> int:
    return xxhash.xxh3_64_intdigest(f"{torch_seed} {rank}".encode()) >> 1
