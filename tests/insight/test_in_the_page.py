"""What a front end gets of a rank's widgets and bars, of a cell's number, and for Tab and Shift-Tab."""

import re

from kernel import wait_until

VIEW = "application/vnd.jupyter.widget-view+json"


def state_of(cell, model):
    state = {}
    for _, _, content in cell.messages:
        if content.get("comm_id") == model:
            state.update(content["data"].get("state", {}))
    return state


def test_the_first_ranks_widgets_are_live_and_keep_their_last_state(nb):
    cell = nb.run("""
        %%ddp --quiet
        import ipywidgets as w
        from IPython.display import display, clear_output
        label, out = w.Label("none"), w.Output()
        display(label, out)
        for n in range(3000): label.value = f"{n} on {rank}"
        with out: print("old"); clear_output(wait=True); print("new", rank)
    """)
    label, out = (state_of(cell, view["model_id"]) for view in cell.displays(VIEW))
    assert label["value"] == "2999 on 0" and [item["text"] for item in out["outputs"]] == ["new 0\n"]
    assert cell.said == "" and len(cell.messages) < 1000
    assert state_of(nb.run("%%ddp\nlabel.value = 'again'"), cell.displays(VIEW)[0]["model_id"]) == {"value": "again"}


def test_a_slider_reaches_a_background_run(nb):
    nb.run("""
        %%ddp --background
        import ipywidgets as w
        slider = w.IntSlider(); open(f"model{rank}", "w").write(slider.model_id)
        while rank == 0 and slider.value == 0: time.sleep(0.01)
        chosen = slider.value
    """)
    wait_until(lambda: (nb.cwd / "model0").exists() and (nb.cwd / "model0").read_text())
    model = (nb.cwd / "model0").read_text()
    wait_until(lambda: model in nb.value("list(__import__('comm').get_comm_manager().comms)"))
    content = {"comm_id": model, "data": {"method": "update", "state": {"value": 7}, "buffer_paths": []}}
    nb.client.shell_channel.send(nb.client.session.msg("comm_msg", content))
    nb.run("%ddp wait")
    assert nb.value("chosen") == 7


def test_a_bar_that_is_not_to_stay_is_wiped(nb):
    cell = nb.run("%%ddp --quiet\nfrom tqdm import tqdm\nfor _ in tqdm(range(30), leave=False): time.sleep(0.03)")
    forms = [content["data"]["text/plain"] for _, kind, content in cell.messages if kind.endswith("display_data")]
    assert "/30" in forms[0] and forms[-1] == ""


def test_a_cell_that_is_run_again_has_its_new_number(nb):
    for _ in range(2):
        cell = nb.fail("%%ddp\nraise ValueError")
        number = next(content["execution_count"] for _, kind, content in cell.messages if kind == "execute_input")
        assert set(re.findall(r"In\[(\d+)\]", cell.said)) == {str(number)}
        nb.run("pass")


def test_tab_offers_the_given_names_and_shift_tab_the_cells_help(nb):
    def offered(code):
        return nb.client.complete(code, reply=True, timeout=60)["content"]["matches"]

    def help_of(code):
        return nb.client.inspect(code, 4, reply=True, timeout=60)["content"]["data"]["text/plain"]

    assert "world_size" in offered("%%ddp\nx = world_s") and "world_size" not in offered("x = world_s")
    assert "--detect-nan" in help_of("%%ddp\npass") and "%ddp undo" in help_of("%ddp status")
