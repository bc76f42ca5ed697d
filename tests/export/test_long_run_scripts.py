"""What background cells, checkpoints, undo and map mean in an exported script."""

from export.scripts import IMPORTS, Run, export, world


def test_each_has_a_meaning(tmp_path):
    export(
        tmp_path,
        IMPORTS,
        "count = torch.zeros(1)",
        """
        %%ddp --background
        batches = nbddp.prepare(DataLoader(range(8), 2))
        run = nbddp.checkpoint("saved", {"count": count, "batches": batches})
        for epoch in run.epochs(2):
            for _ in batches: count += 1
        """,
        "%ddp wait",
        "%%ddp\ncount += 100",
        "%ddp undo",
        "say('found', (count.item(), nbddp.peek('count').item(), nbddp.map(lambda k: k * nbddp.world_size(), [1, 2])))",
        "%ddp last",
    )
    for resumes in (False, True):
        run = Run(tmp_path, world(2)).checked()
        assert run.said["found"][0] == (8, 8, [1, 2])
        assert ("resuming from" in run.output) == resumes
