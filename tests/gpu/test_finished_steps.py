"""Whatever ends a cell, the notebook has the last step that all ranks finished, and no garbage goes unnamed."""

import pytest

SETUP = """
import copy
model, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double(), torch.randn(6, 3).double()
initial = copy.deepcopy(model)
def update(net, opt, rows):
    opt.zero_grad(); loss = net(rows).square().mean(); loss.backward(); opt.step()
    return loss.detach()
def steps_in(weights, opt=None):
    "After how many steps one CPU process has these weights, and this state of Adam."
    weights, alone = list(weights), copy.deepcopy(initial); reference = torch.optim.Adam(alone.parameters(), 0.01)
    state = lambda o: [value for own in o.state.values() for _, value in sorted(own.items())] if opt else []
    for count in range(80):
        pairs = list(zip([*weights, *state(opt)], [*alone.parameters(), *state(reference)]))
        if len(state(opt)) == len(state(reference)) and all(torch.allclose(a.cpu(), b, 0, 1e-9) for a, b in pairs):
            return count
        update(alone, reference, x)
"""
START = (
    "%%ddp\nnet = DDP(model.to(device)); opt = torch.optim.Adam(net.parameters(), 0.01); rows = x[rank::2].to(device)"
)
KEPT = "steps_in(model.parameters(), opt)"
RAISE, KILL = "raise ValueError('planned')", "torch.cuda.synchronize(); os.kill(os.getpid(), 9)"
ASSERT = "rows[torch.tensor([99], device=device)]"
#: As with a driver that lets no side stream through.
UNREADABLE = (
    "vars(__import__('sys').modules['nbddp._compat.pytorch.cuda']).update(on_side_stream=lambda: time.sleep(99))"
)


@pytest.fixture
def nb(two_gpus):
    two_gpus.run(SETUP)
    return two_gpus


def loop(event, step="update(net, opt, rows).item()", steps=30):
    """In its first ten steps, DDP keeps the host from running far ahead of the GPU."""
    return f"{START}\nmade = 0\nfor i in range({steps}):\n    {event}\n    {step}\n    made += 1"


def assert_goes_on_from(nb, steps):
    assert nb.value(KEPT) == steps
    nb.run("%%ddp\nupdate(net, opt, x[rank::2].to(device));")
    assert nb.value(KEPT) == steps + 1


@pytest.mark.parametrize("step", ["update(net, opt, rows).item()", "update(net, opt, rows)"], ids=["in step", "ahead"])
@pytest.mark.parametrize(("fault", "culprit"), [(RAISE, 0), (RAISE, 1), (KILL, 0), (KILL, 1), (ASSERT, 1)])
def test_a_fault_on_one_rank_keeps_the_weights_and_the_optimizer(nb, fault, culprit, step):
    failed = nb.fail(loop(f"if i == 12 and rank == {culprit}: torch.cuda.synchronize(); {fault}", step))
    assert nb.on_ranks("globals().get('made')") == [12, 12] or "`made`" in failed.notices
    if fault == ASSERT:
        assert "device-side assert" in nb.value("str(__import__('sys').last_value)") and "code 70" not in failed.said
    else:
        assert "frame #" not in failed.said
    assert_goes_on_from(nb, 12)


def test_the_statistics_of_a_model_that_the_cell_moved_come_from_the_survivor(nb):
    nb.run("model.append(nn.BatchNorm1d(2).double());")
    assert "`model`" not in nb.fail(loop(f"if i == 12 and rank == 0: {KILL}")).notices
    assert nb.value("model[3].num_batches_tracked.item()") in (12, 13)


def test_a_model_with_kept_weights_is_not_said_to_be_as_it_was(nb):
    notices = nb.fail(loop(f"model.seen = i\n    if i == 3 and rank == 0: {KILL}")).notices
    assert "`model`" in notices and "apart from the weights" in notices
    assert_goes_on_from(nb, 3)


def test_a_fault_before_the_first_step_leaves_no_state_in_the_optimizer(nb):
    nb.run(START)
    nb.fail(f"%%ddp\nif rank == 1: {KILL}\nfor _ in range(3): update(net, opt, rows)")
    assert_goes_on_from(nb, 0)


def test_a_fault_between_backward_and_the_update_gives_a_whole_step(nb):
    step = (
        f"opt.zero_grad(); net(rows).square().mean().backward()\n    if i == 7 and rank == 1: {RAISE}\n    opt.step()"
    )
    failed = nb.fail(loop("pass", step))
    assert "`made`" in failed.notices
    assert_goes_on_from(nb, 7)


def test_the_gradients_of_an_aborted_step_are_gone(nb):
    step = "loss = net(rows).square().mean(); loss.backward(); loss.item(); opt.step(); opt.zero_grad()"
    nb.fail(loop(f"if i == 12 and rank == 1: {RAISE}", step))
    assert nb.on_ranks("[p.grad for p in model.parameters()]") == [[None] * 4] * 2


def test_counters_are_named_for_a_loop_with_no_optimizer(nb):
    nb.run("%%ddp\ntotal, made = torch.zeros(3, device=device), 0")
    code = f"%%ddp\nfor i in range(9):\n    if i == 4 and rank: {RAISE}\n    t = torch.ones(1, device=device); dist.all_reduce(t); total += t; made += 1"
    assert "`made`" in nb.fail(code).notices and nb.value("total.tolist()") == [8] * 3


def test_a_model_that_begins_late_in_the_cell_keeps_its_steps(nb):
    earlier = "other = DDP(copy.deepcopy(model).to(device)); first = torch.optim.Adam(other.parameters())\nfor _ in range(17): update(other, first, x.to(device))\ntime.sleep(1)\nnet ="
    nb.fail(loop(f"if i == 12 and rank == 1: {KILL}").replace("net =", earlier))
    assert_goes_on_from(nb, 12)


def test_a_failed_save_while_the_other_rank_is_in_a_barrier(nb):
    failed = nb.fail(loop("pass", steps=5) + "\nif rank == 0: torch.save(model, 'no/such/folder')\ndist.barrier()")
    assert failed.notices == ""
    assert_goes_on_from(nb, 5)


@pytest.mark.parametrize("longer", [0, 1])
def test_one_extra_batch(nb, longer):
    assert "uneven" in nb.fail(loop("pass", steps=f"5 + (rank == {longer})")).said
    assert_goes_on_from(nb, 5)


def test_quitting_the_debugger(nb):
    nb.fail(loop("if i == 4 and rank == 0: breakpoint()"), answers=["q"])
    assert_goes_on_from(nb, 4)


def test_what_a_loop_updates_in_place_is_kept_and_what_it_only_queued_is_named(nb):
    nb.run("%%ddp\nlast = torch.zeros((), device=device); total = torch.zeros(3, device=device)")
    step = "last = update(net, opt, rows); total += 1; average.add_(1); nbddp.log(loss=last)"
    code = loop(f"if i == 12 and rank == 1: {RAISE}", step).replace("made = 0", "made = 0; average = total * 0")
    failed = nb.fail(code)
    assert "garbage" in failed.notices and failed.notices.count("%ddp pull last") == 1
    assert nb.value("total.tolist(), average.tolist(), last.item()") == ([12] * 3, [12] * 3, 0)
    losses = nb.value("nbddp.history()['loss']")
    assert len(losses) == 12 and max(losses) < 10
    assert "may be garbage" in nb.run("%ddp pull last").notices


def test_a_new_model_and_a_list_outlive_the_garbage_in_them(nb):
    step = "model.last = update(net, opt, rows); model.hits = model.last.long(); losses.append(model.last)"
    code = loop(f"if i == 12 and rank == 1: {RAISE}", step).replace(
        "net =", "model, losses = copy.deepcopy(initial), []; net ="
    )
    assert "garbage in `losses`, `model`" in nb.fail(code).notices
    good, bad = nb.value("[sum(loss.isnan().item() == so for loss in losses) for so in (False, True)]")
    assert good == 13 and bad > 0 and nb.value("model.last.isnan().item()")
    assert_goes_on_from(nb, 12)


def test_a_pinned_tensor_gets_no_garbage(nb):
    nb.run("%%ddp\nseen = torch.ones(2).pin_memory()")
    nb.fail(
        f"%%ddp\nif rank: {RAISE}\nt = torch.ones(2, 1, device=device); dist.all_reduce(t); seen.copy_(t[:, 0], non_blocking=True)"
    )
    assert nb.value("seen.tolist()") == [1, 1]


@pytest.mark.parametrize("fault", [RAISE, KILL])
def test_a_checkpoint_written_in_finally_has_the_finished_steps(nb, fault):
    nb.fail(f"""{START}
try:
    for i in range(30):
        if i == 7 and rank == 1: {fault}
        update(net, opt, rows)
    torch.cuda.synchronize()
finally:
    if rank == 0: torch.save(list(model.parameters()), "last.pt")""")
    assert nb.value("steps_in(torch.load('last.pt', map_location='cpu'))") == 7


def test_where_the_gpu_cannot_be_read_the_results_are_held_back(nb):
    nb.run(loop("pass", steps=2))
    nb.run(f"%%ddp\n{UNREADABLE}")
    failed = nb.fail(f"%%ddp\nfor i in range(9):\n    if i == 3 and rank == 1: {KILL}\n    update(net, opt, rows)")
    assert "garbage" in failed.notices and "model" in failed.notices
    assert_goes_on_from(nb, 2)
    assert nb.run("%ddp pull model").notices == "" and nb.value(KEPT) == 3


def test_without_nccls_record_the_results_are_held_back(nb):
    nb.run(loop("pass", steps=2))
    recorder = "__import__('sys').modules['nbddp._compat.pytorch.distributed.flight_recorder']"
    nb.run(f"%%ddp\n{recorder}.NCCL_RECORD.holds = False")
    cell = f"%%ddp\nfor i in range(9):\n    if i == 3 and rank == 1: {KILL}\n    update(net, opt, rows)"
    failed = nb.fail(cell, timeout=60)
    assert "garbage" in failed.notices and "model" in failed.notices
    assert_goes_on_from(nb, 2)


def test_a_file_from_a_rank_that_could_not_be_mended_is_named(nb):
    failed = nb.fail(loop(f"if i == 3 and rank == 1: {RAISE}").replace("made = 0", f"made = 0; {UNREADABLE}"))
    assert "any file that was written from them" in failed.notices
    assert_goes_on_from(nb, 3)


INDEXED = """
model.register_buffer("order", torch.arange(3))  # as BERT has its positions. DDP broadcasts it before each forward pass
model.register_forward_pre_hook(lambda module, args: args[0][:, module.order]);
"""


@pytest.mark.parametrize("fault", [RAISE, KILL])
def test_steps_are_kept_where_the_garbage_breaks_cuda(nb, fault):
    nb.run(INDEXED)
    step = "loss = update(net, opt, rows); nbddp.log(loss=loss); total += 1; pinned.copy_(total, non_blocking=True)"
    made = "made = 0; total, pinned = torch.zeros(1, device=device), torch.zeros(1).pin_memory()"
    event = f"if i == 12 and rank == 0: torch.cuda.synchronize(); {fault}"
    failed = nb.fail(loop(event, step).replace("made = 0", made))
    assert "broke CUDA on rank 1" in failed.said and "frame #" not in failed.said
    assert nb.value("__import__('sys').last_value.ranks") == [0]
    assert nb.value("len(nbddp.history()['loss'])") == 12
    assert "garbage in `loss`, `pinned`" in failed.notices
    on_rank_1 = "rank and (total.item(), total.is_cuda, loss.isnan().item(), pinned.isnan().item())"
    assert nb.on_ranks(on_rank_1)[1] == (12, True, True, True)
    assert nb.on_ranks("model.order.tolist()") == [[0, 1, 2]] * 2
    assert_goes_on_from(nb, 12)


def test_a_rank_that_the_abort_has_broken_is_not_blamed(nb):
    nb.run(INDEXED)
    nb.fail(loop(f"if i == 3 and rank == 0: {RAISE}").replace("made = 0", f"made = 0; {UNREADABLE}"))
    assert nb.value("str(__import__('sys').last_value)") == "ValueError on rank 0: planned"
    assert_goes_on_from(nb, 3)


def test_a_loop_that_averages_and_applies_its_own_gradients_keeps_its_steps(nb):
    nb.run("layer = nn.Linear(3, 1, bias=False); layer.weight.data.zero_();")
    nb.fail(f"""
        %%ddp
        for i in range(9):
            if i == 4 and rank == 1: {KILL}
            layer.to(device).zero_grad(); layer.weight.sum().backward()
            dist.all_reduce(layer.weight.grad); layer.weight.data -= layer.weight.grad
    """)
    assert nb.value("layer.weight.tolist()") == [[-8] * 3]


def test_steps_are_counted_for_each_optimizer(nb):
    second = "made = 0; second = torch.optim.SGD([torch.zeros(1, device=device, requires_grad=True)])"
    code = loop(f"if i == 12 and rank == 1: {KILL}", "update(net, opt, rows); second.step()")
    assert "from step 12 of this cell" in nb.fail(code.replace("made = 0", second)).notices


def test_a_sharded_model_keeps_its_steps(nb):
    code = loop(f"if i == 4 and rank == 1: {RAISE}").replace("DDP(model.to(device))", "fully_shard(model)")
    nb.run("from torch.distributed.fsdp import fully_shard")
    nb.fail(code)
    assert_goes_on_from(nb, 4)


@pytest.mark.parametrize("culprit", [0, 1])
def test_the_post_mortem_has_the_failed_ranks_own_state(nb, culprit):
    nb.fail(loop(f"if i == 3 and rank == {culprit}: model[0].bias.data.fill_(42); {RAISE}"))
    nb.run("model[0].bias.data.zero_();")
    shown = nb.run("%ddp debug", answers=["p 'saw', model[0].bias[0].item(), made", "q"]).text
    assert "('saw', 42.0, 3)" in shown
    assert nb.on_ranks("model[0].bias[0].item()") == [0, 0]


# The stop button


def test_a_stop_waits_for_a_step_that_is_long_on_the_gpu(nb):
    stopped = nb.fail(loop("if i == 5: print('slow' + 'ly'); torch.cuda._sleep(13 * 10**9)"), interrupt_on="slowly")
    assert "queued on its GPU" in stopped.notices and "killed" not in stopped.said
    assert nb.value(KEPT) in (5, 6)


def test_a_stop_keeps_the_steps_of_a_host_that_is_ahead(nb):
    event = "torch.cuda._sleep(10**9 // 2); i == 6 and print('queu' + 'ed')"
    nb.fail(loop(event, "update(net, opt, rows)", steps=9), interrupt_on="[rank 1] queued")
    assert nb.value(KEPT) >= 6 and nb.value(KEPT) - nb.value("made") in (0, 1)


def test_a_stop_while_one_rank_validates(nb):
    code = loop("pass", steps=5) + "\nif rank == 0: print('valid' + 'ating'); time.sleep(600)\ndist.barrier()"
    assert nb.fail(code, interrupt_on="validating").notices == ""
    assert_goes_on_from(nb, 5)


def test_a_failure_waits_for_the_other_ranks_gpu(nb):
    nb.fail(loop(f"if i == 5 and rank == 1: {RAISE}\n    if i == 5: torch.cuda._sleep(6 * 10**9)"))
    assert_goes_on_from(nb, 5)


def test_a_second_press_ends_a_kernel_that_never_would(nb):
    nb.run(loop("pass", steps=2))
    press = nb.manager.interrupt_kernel
    code = "%%ddp\ntorch.cuda._sleep(10**13); print('spin' + 'ning')"
    assert "had to be killed" in nb.fail(code, when={"spinning": press, "the cell waits for": press}).said
    assert_goes_on_from(nb, 2)
