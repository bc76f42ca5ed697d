"""A page that is loaded again, and a kernel that is restarted, under a dashboard."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)
pytestmark = pytest.mark.slow

COUNTING = (
    "%%ddp --background\nfor step in range(10**6):\n    nbddp.log(count=1 + os.path.exists('more')); time.sleep(0.05)"
)


def test_a_background_dashboard_is_live_after_a_reload_and_its_button_stops_the_run(lab):
    notebook = lab(COUNTING)
    output = notebook.run(1)
    expect(output).to_contain_text("count 1")
    notebook.save()
    notebook.open(notebook.path.name)
    notebook.touch("more")
    expect(output).to_contain_text("count 2")
    output.get_by_role("button", name="Stop").click()
    expect(output).to_contain_text("Stopped after")


def test_a_blocking_cell_shows_its_end_after_a_reload(lab):
    notebook = lab("%%ddp\nwait_for('reloaded'); print('last' + 'words'); raise ValueError('the' + 'cause')")
    output = notebook.start(1)
    expect(output).to_contain_text("running")
    notebook.save()
    notebook.page.reload()
    notebook.cell(1).wait_for()
    notebook.touch("reloaded")
    for text in ("Failed after", "lastwords", "thecause"):
        expect(output).to_contain_text(text)


def test_after_a_restart_no_dashboard_claims_to_be_running(lab):
    notebook = lab(COUNTING, "6 * 7")
    output = notebook.run(1)
    expect(output.locator(".nbddp-layer > .nbddp-row").first).to_be_visible()
    notebook.page.locator(".jp-NotebookPanel-toolbar [data-command='notebook:restart-kernel']").click()
    notebook.page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(output.locator(".nbddp-row:visible")).to_have_count(0)
    icons = "all => all.map(e => getComputedStyle(e, '::before')).filter(s => s.content != 'none' && /awesome/i.test(s.fontFamily) && s.display != 'none').length"  # noqa: E501
    assert output.locator("*").evaluate_all(icons) == 0
    expect(notebook.run(2)).to_contain_text("42")
