"""Explains the errors that come of a rank's being on a machine without the notebook's files. Runs in the kernel."""

from __future__ import annotations

import os
import re

from nbddp._protocol.messages import Failure
from nbddp._usercode import shipping_out


def explain(failure: Failure, node: str) -> str:
    """A notice, if the notebook's machine has what the node lacks."""
    if found := re.match(r"No module named '([\w.]+)'", failure.text):
        reason = shipping_out.why_absent(found[1].partition(".")[0])
        return reason and f"{node} has no module `{found[1]}`, which {reason}"
    found = re.search(r"No such file or directory: '(.+)'", failure.text)
    if found and os.path.exists(found[1]):
        return (
            f"{found[1]} is on the notebook's machine, but not on {node}, and nbddp sends no files. Read it in a plain "
            "cell and use the variable, or put it where every node finds it."
        )
    if failure.type_name == "KeyError" and (name := failure.text.strip("'")) in os.environ:
        return (
            f"the environment variable {name} is set in the notebook, but goes to {node} only if you name it: "
            f'%config DDPMagics.env = ["{name}"]'
        )
    return explain(failure.cause, node) if failure.cause else ""
