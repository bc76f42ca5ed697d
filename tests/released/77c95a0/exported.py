#!/usr/bin/env python
#
# Exported from every_construct.ipynb by nbddp.
#
#     torchrun --nproc-per-node=2 exported.py
#
# Each `script_.*_cell()` line ends one cell and begins the next. A %%ddp cell is given `rank`, `local_rank`,
# `world_size` and `device`. The other cells see a world of one and, in the variables that `uses` names, rank 0's values
# and unwrapped models.

from __future__ import annotations

import asyncio
import os
import runpy

import nbddp
from nbddp import script as script_
from IPython.display import display

script_.start(globals(), backend='gloo')


# # A notebook whose export has all that the exporter can write


# Cell 2: on every rank, rank 0 first, because cell 8 needs `DataLoader`
# NOTE: `%pip install nothing` is left out: install the packages before you start the script.
# NOTE: `%matplotlib inline` cannot be translated, and is left out.
script_.shared_cell()
pass
# %load_ext nbddp
# %pip install nothing
# %matplotlib inline
import json, os, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import nbddp
script = "a name that the runtime cannot have"
seen = {}


# Cell 3: on every rank, rank 0 first, because `os.chdir('work')` changes the process
# NOTE: `!mkdir -p work` becomes a shell command.
script_.shared_cell()
script_.shell('mkdir -p work')
os.chdir('work')
os.environ['FLAVOUR'] = 'plain'


# Cell 4: on every rank, rank 0 first, because cell 5 computes the names that it reads
script_.shared_cell(in_turn=True)
with open('constants.py', 'w', encoding='utf-8') as _file:
    _file.write("""\
RATE = 0.125
""")


# Cell 5: on every rank, rank 0 first, because it computes the names that it binds
# NOTE: `%run constants.py` needs that file when the script runs.
script_.shared_cell()
globals().update((k, v) for k, v in runpy.run_path('constants.py', run_name='__main__').items() if not k.startswith('__'))


# Cell 6: once on each node, because later cells may need its files
# NOTE: `%%bash` becomes a shell command.
if script_.node_cell():
    script_.shell("""\
echo once >> downloaded.txt""")


# Cell 7: on every rank, rank 0 first, because cell 10 needs `lines`
# NOTE: `lines = !echo {word} $word` becomes a shell command.
# NOTE: `%time` is left out; the code after it runs.
script_.shared_cell()
word = "echoed"
lines = script_.shell(f'echo {word} {word}', capture=True)
size = 7


# Cell 8: on every rank, rank 0 first, because cell 10 needs `box`
# NOTE: `%%time` is left out; the code under it runs.
script_.shared_cell(in_turn=True)
# %%time
inputs = torch.arange(2.0 * size).reshape(size, 2) / 8
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 3)
model = nn.Linear(2, 1)
nn.init.zeros_(model.weight); nn.init.zeros_(model.bias)
table, counts, box = torch.zeros(2), [0], {}
with open("turns.txt", "w") as turns:
    turns.write("written")
del turns


# Cell 9
# NOTE: it is tagged skip-execution, so it is left out.
# raise RuntimeError("this cell is skipped")


# Cell 10: %%ddp, on every rank
# NOTE: `--timeout` is left out: the cell runs to its end.
script_.ddp_cell(per_rank="own")
model, batches = nbddp.prepare(model, loader)
optimizer = torch.optim.SGD(model.parameters(), RATE)
for x, y in batches:
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean()
    loss.backward()
    optimizer.step()
    nbddp.log(rank=rank)
own, replaced = 10 * rank, rank
table += rank + 1
counts[0] = box["rank"] = rank + 1
given = nbddp.gather([(rank, local_rank, world_size, str(device), os.environ["FLAVOUR"], lines[0], len(script))])
files = [open(name).read() for name in ("downloaded.txt", "turns.txt")]


# Cell 11
# NOTE: `%%ddp --compare` keeps no results, so the cell is left out.
# %%ddp --compare
# raise RuntimeError("this cell is left out")


# Cell 12: on rank 0 only
if script_.rank_0_cell(uses="model own seen"):
    display(type(model).__name__)
    seen["plain"] = [type(model).__name__, nbddp.world_size(), own, nbddp.per_rank("own"), nbddp.history()]


# Cell 13: on every rank, rank 0 first, because cell 16 needs `replaced`
script_.shared_cell(uses="counts table", sets="counts. replaced table.*")
replaced = 5
table.fill_(7)
counts[0] = 9


# Cell 14: once on each node, because later cells may need its files
# NOTE: `!echo {own} >> downloaded.txt` becomes a shell command.
if script_.node_cell(uses="own"):
    script_.shell(f'echo {own} >> downloaded.txt')


# Cell 15: %%ddp --on 1
if script_.ddp_cell(on=[1], uses="box own", sets="box. only"):
    only = own + 1
    box["rank"] = 20


# Cell 16: %%ddp, on every rank
script_.ddp_cell()
async def _cell():
    global asyncio, kept
    import asyncio
    await asyncio.sleep(0)
    kept = nbddp.gather([(own, replaced, table.tolist(), counts, box, only, open("downloaded.txt").read())])
asyncio.run(_cell())


# Cell 17: on rank 0 only
# NOTE: `%autoreload 2` cannot be translated, and is left out.
# NOTE: `found = %who_ls` cannot be translated. The script stops there until you rewrite the line.
if script_.rank_0_cell():
    # %ddp restart
    if False:
        pass  # %autoreload 2
        raise NotImplementedError('Rewrite in Python: found = %who_ls')


# Cell 18: %%ddp, on every rank
script_.ddp_cell(restart=True, last=True)
restarted = nbddp.gather([own])


# Cell 19: on rank 0 only
if script_.rank_0_cell(uses="files given kept model restarted seen"):
    weights = [round(number, 4) for number in torch.cat([model.weight[0], model.bias]).tolist()]
    with open("result.json", "w") as result:
        json.dump(dict(seen, given=given, files=files, kept=kept, restarted=restarted, weights=weights), result)


script_.finish()
