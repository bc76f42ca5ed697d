"""The visual debugger, a rank's widgets, a prompt and narrow windows, in JupyterLab."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)
pytestmark = pytest.mark.slow


def test_a_breakpoint_in_the_gutter_stops_rank_0(lab):
    notebook = lab("%%ddp\nsecret = 4321 + rank\ndist.barrier()\nprint('went' + 'on')")
    page = notebook.page
    page.locator(".jp-DebuggerBugButton").click()
    (gutter := notebook.cell(1).locator("div.cm-breakpoint-gutter")).wait_for()
    expect(page.locator(".jp-DebuggerVariables")).to_be_visible()
    line = notebook.cell(1).locator(".cm-line").nth(2).bounding_box()
    gutter.click(position={"x": 6, "y": line["y"] + line["height"] / 2 - gutter.bounding_box()["y"]})
    expect(page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)
    output = notebook.start(1)
    expect(notebook.cell(1).locator(".jp-DebuggerEditor-highlight")).to_have_text("dist.barrier()")
    expect(output).to_contain_text("at a breakpoint")
    expect(page.locator(".jp-DebuggerVariables")).to_contain_text("4321")
    page.keyboard.press("F9")
    expect(output).to_contain_text("wenton")


def test_a_ranks_widget_is_live_and_survives_a_reload(lab):
    notebook = lab("""
        %%ddp --background
        import ipywidgets as w
        box, label = w.Checkbox(description="enough"), w.Label("before")
        display(w.VBox([box, label]))
        while rank == 0 and not box.value: time.sleep(0.02)
        label.value = "afterwards"
    """)
    output = notebook.run(1)
    output.get_by_label("enough").check()
    expect(output.locator(".widget-label", has_text="afterwards")).to_be_visible()
    expect(output).to_contain_text("Done in")
    notebook.save()
    notebook.open(notebook.path.name)
    expect(output.locator(".widget-label", has_text="afterwards")).to_be_visible()


def test_the_dashboard_is_current_at_a_prompt_and_fits_narrow_windows(lab):
    notebook = lab("%%ddp\nif rank == 0: breakpoint()\nwait_for('prompt')\ndist.barrier()")
    output = notebook.start(1)
    box = output.locator(".jp-OutputArea-stdin-item:not(.jp-OutputArea-stdin-hiding) input")
    box.wait_for()
    notebook.touch("prompt")
    row = output.locator(".nbddp-layer > .nbddp-row").nth(1)
    expect(row).to_contain_text("waiting in barrier")
    notebook.page.set_viewport_size({"width": 900, "height": 700})
    expect(row.locator("p").nth(1)).to_be_hidden()
    expect(row.locator("p").nth(4)).to_be_in_viewport(ratio=1)
    # By selector, since each redraw replaces the element.
    width = "document.querySelectorAll('.nbddp-layer > .nbddp-row')[1].children[4].clientWidth"
    assert notebook.page.wait_for_function(f"{width} > 180")
    notebook.page.set_viewport_size({"width": 420, "height": 700})
    expect(row.locator("p").nth(5)).to_be_in_viewport(ratio=1)
    box.fill("c")
    box.press("Enter")
    expect(output).to_contain_text("Done in")
