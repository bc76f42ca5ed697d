"""How start-up, a warm cell and memory grow with the number of CPU ranks, and with ten times the data."""

from __future__ import annotations

from harness import IMPORTS, kernel, spread

if __name__ == "__main__":
    print("ranks | restart | warm cell | reading 100 MiB | reading 1,000 MiB | private memory per rank")
    with kernel("%load_ext nbddp", IMPORTS, "small, large = torch.rand(100 << 18), torch.rand(1000 << 18)") as nb:
        for size in (2, 4, 8, 16):
            nb.run(f"%ddp start --devices cpu -n {size}")
            columns = [[nb.run("%ddp restart") for _ in range(5)]]
            for cell in ("dist.all_reduce(torch.ones(1));", "small[::1024].sum();", "large[::1024].sum();"):
                columns.append([nb.run(f"%%ddp\n{cell}") for _ in range(12)][1:])
            nb.run("%%ddp\npid = os.getpid()")
            pids = nb.value("__import__('nbddp').per_rank('pid')")
            nb.run("del pid")
            private = max(process.memory_full_info().uss for process in nb.descendants() if process.pid in pids)
            print(size, *map(spread, columns), f"{private / 1e6:.0f} MB", sep=" | ", flush=True)
