"""The dashboard in JupyterLab, with real ranks. Cells wait for files that the tests make, so nothing is timed."""

import re

import nbformat
import pytest

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)
pytestmark = pytest.mark.slow


def row(output, rank):
    return output.locator(".nbddp-layer > .nbddp-row").nth(rank)


def test_rows_change_while_a_cell_runs_and_an_opened_row_stays_open(lab):
    notebook = lab("""
        %%ddp
        print("first words of", rank)
        if rank == 1:
            wait_for("rows-1")
        dist.barrier()
        print("second words of", rank)
        wait_for("rows-2")
    """)
    output = notebook.start(1)
    expect(row(output, 0)).to_contain_text("waiting in barrier")
    expect(row(output, 0)).to_contain_text("dist.barrier()")
    expect(row(output, 1)).to_contain_text(re.compile(r"running.*straggler.*MiB"))

    recent = output.locator(".nbddp-output:visible")
    expect(recent).to_have_count(0)
    output.get_by_label("Recent output of rank 1").click()
    expect(recent).to_have_text("first words of 1")
    notebook.touch("rows-1")
    expect(row(output, 0)).not_to_contain_text("barrier")
    expect(recent).to_have_text("first words of 1 second words of 1")

    notebook.touch("rows-2")
    expect(output).to_contain_text("Done in")
    expect(output.locator(".jupyter-widgets")).to_have_count(0)


def test_a_curve_grows_its_name_stays_text_and_the_result_survives_a_reload(lab):
    name = "<img src=x onerror=alert(1)> $a$ and $b$"
    notebook = lab(f"""
        %%ddp
        for step in range(20):
            if step == 10:
                wait_for("curve-1")
            nbddp.log(**{{{name!r}: 20 - step + rank}})
        wait_for("curve-2")
    """)
    output = notebook.start(1)
    curve = output.locator(".nbddp-curve")
    expect(curve).to_have_attribute("d", re.compile(r"^M(\d+,\d+ ?){10}h0$"))
    notebook.touch("curve-1")
    expect(curve).to_have_attribute("d", re.compile(r"^M(\d+,\d+ ?){20}h0$"))
    expect(output).to_contain_text(f"{name} 1.5")
    expect(output.locator("img")).to_have_count(0)
    notebook.touch("curve-2")
    notebook.wait(1)
    expect(output).to_contain_text("Done in")

    saved = notebook.save()
    assert "widget-view" not in str(saved)
    notebook.open(notebook.path.name)
    expect(curve).to_be_visible()
    expect(output).to_contain_text(f"{name} 1.5")

    saved.cells[0].source += "\n# Edited elsewhere, so JupyterLab distrusts it and removes styles and SVG."
    nbformat.write(saved, notebook.path.with_name("untrusted.ipynb"))
    notebook.open("untrusted.ipynb")
    expect(output).to_contain_text(re.compile(rf"Done in.*{re.escape(name)} 1\.5.*█.*▁", re.DOTALL))
    expect(output.locator("tbody tr")).to_have_count(2)
    expect(output.locator(".nbddp :is(img, svg)")).to_have_count(0)


def test_a_breakpoint_is_answered_in_the_input_box(lab):
    notebook = lab("""
        %%ddp
        secret = 1000 + rank
        if rank == 1:
            breakpoint()
        dist.barrier()
    """)
    output = notebook.start(1)
    expect(row(output, 1)).to_contain_text("at a breakpoint")
    box = output.locator(".jp-OutputArea-stdin-item:not(.jp-OutputArea-stdin-hiding) input")
    box.fill("p secret * 2")
    box.press("Enter")
    expect(output).to_contain_text("2002")
    box.fill("c")
    box.press("Enter")
    expect(output).to_contain_text("Done in")


def test_the_stop_button_stops_a_blocked_cell_and_the_next_one_runs(lab):
    notebook = lab(
        "%%ddp\nif rank == 1:\n    wait_for('never')\ndist.all_reduce(torch.ones(1))",
        "%%ddp\ntotal = torch.ones(1)\ndist.all_reduce(total)\nprint('total', total.item())",
    )
    output = notebook.start(1)
    expect(row(output, 0)).to_contain_text("waiting in all_reduce")
    notebook.press_stop()
    expect(output).to_contain_text("Stopped after")
    notebook.wait(1)
    expect(notebook.run(2)).to_contain_text("[rank 1] total 2.0")


def test_text_takes_the_colour_of_each_theme(lab):
    notebook = lab("%%ddp\nwait_for('theme')")
    output = notebook.start(1)
    for scheme, text in (("light", r"rgba?\(0, 0, 0"), ("dark", r"rgba?\(255, 255, 255")):
        notebook.page.emulate_media(color_scheme=scheme)
        expect(row(output, 0)).to_have_css("color", re.compile(text))
    notebook.touch("theme")
    expect(output.locator("summary")).to_have_css("color", re.compile(text))
