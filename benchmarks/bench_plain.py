"""What nbddp costs a plain cell whose variables differ by rank, against a kernel that has never loaded it."""

from __future__ import annotations

from harness import IMPORTS, judge, kernel, ratio, show

TURNS = 15
METER = "class Meter:\n    def add(self, n): self.n += n"
VALUES = "total, counts, t, meter = rank, {'n': rank}, torch.full((4,), rank), Meter(); meter.n = rank"
LOOPS = {
    "a sum": "for i in range(2_000_000): total += i",
    "a name": "for i in range(2_000_000): total = i",
    "a key": "for i in range(2_000_000): counts['n'] = i",
    "an attribute": "for i in range(2_000_000): meter.n = i",
    "a method": "for i in range(1_000_000): meter.add(i)",
    "a tensor": "for i in range(100_000): t.add_(1)",
}


def main() -> None:
    print("\nA plain cell that writes in a loop")
    with kernel(IMPORTS, METER, "rank = 0") as bare, kernel("%load_ext nbddp", IMPORTS, METER) as ours:
        for name, loop in LOOPS.items():
            without, with_nbddp = [], []
            for _ in range(TURNS):
                bare.run(VALUES)
                ours.run(f"%%ddp --devices cpu -n 2\n{VALUES}")
                without.append(bare.run(loop))
                with_nbddp.append(ours.run(loop))
            show(f"{name}, without nbddp", without)
            judge(f"{name}, ratio", ratio(with_nbddp, without), at_most=1.2)


if __name__ == "__main__":
    main()
