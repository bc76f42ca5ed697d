"""Boards as a running cell would fill them in, and a reader of the HTML that is drawn from them."""

from html.parser import HTMLParser

from nbddp._kernel.run.progress import Board, Row
from nbddp._protocol.messages import Status


def board_of(size, device="cpu", **status):
    rows = {
        rank: Row(rank, f"node-{rank // 8}", device, "running", Status(1, rank, "running", **status))
        for rank in range(size)
    }
    return Board(rows, "gloo", started=0.0)


def end(board, outcome="done"):
    board.outcome, board.ended = outcome, 12.0
    for row in board.rows.values():
        row.state = outcome


class Page(HTMLParser):
    """The elements of some HTML, and its text without the styles."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += "" if self.cdata_elem == "style" else data

    @property
    def tags(self):
        return {tag for tag, _ in self.elements}

    @property
    def curves(self):
        return [attrs for _, attrs in self.elements if attrs.get("class") == "nbddp-curve"]
