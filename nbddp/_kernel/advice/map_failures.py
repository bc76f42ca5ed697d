"""Words for how a map went wrong: which items failed and why, and where the other results are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbddp._errors import RankError
from nbddp._kernel.advice import failures
from nbddp._kernel.pool.wording import how_it_ended, spans
from nbddp._kernel.run.progress import Items
from nbddp._protocol import messages as m

_MOST_KINDS = 5


@dataclass(frozen=True)
class Fault:
    rank: int
    what: m.Failure | m.Exited
    #: Where the rank was last seen, if it died.
    stack: Sequence[m.Frame] = ()


def error_of(items: Items, faults: Mapping[int, Fault], ended_early: BaseException | None) -> BaseException | None:
    """`ended_early` is what the run itself would raise, as after a stop or a timeout."""
    total = len(items.values)
    if len(items.done) == total and not isinstance(ended_early, KeyboardInterrupt):
        return None
    kinds: dict[str, list[int]] = {}
    for place in sorted(faults):
        kinds.setdefault(repr(failures.likeness(faults[place].what)), []).append(place)
    listed = [in_brief(places, faults[places[0]]) for places in kinds.values()]
    if len(listed) > _MOST_KINDS:
        listed[_MOST_KINDS:] = [f"In all, {_items(sorted(faults))} failed."]
    kept = (
        f"{len(items.done)} of {total} calls finished. Their results are in nbddp.map.results and in this "
        "exception's .results, with None for the others."
    )
    if isinstance(ended_early, KeyboardInterrupt):
        return failures.stopped([*str(ended_early).splitlines()[1:], *listed, "", kept], "the map was stopped")
    if isinstance(ended_early, RankError):
        body = [*ended_early.traceback.splitlines()[1:], "", *listed, kept]
        return failures.rank_error(ended_early.type_name, ended_early.ranks, str(ended_early), body)
    if never := sorted(set(range(total)) - items.done - faults.keys()):
        listed.append(f"No rank was left to run {_items(never)}.")
    if not faults:
        return failures.rank_error("Exit", [0], listed[0], [*listed, kept])
    places = next(iter(kinds.values()))
    first = faults[places[0]]
    ranks = dict.fromkeys(faults[place].rank for place in places)
    who = f"rank {first.rank} (item {places[0]})"
    kind, _, body, remedy = failures.describe(first.what, who, first.stack)
    return failures.rank_error(kind, list(ranks), listed[0], [*body, "", *filter(None, [remedy]), *listed, kept])


def in_brief(places: Sequence[int], fault: Fault) -> str:
    """A sentence about items that failed alike. `fault` is the first one's."""
    what, where = fault.what, f" on rank {fault.rank}" * (len(places) == 1)
    if isinstance(what, m.Exited):
        return f"The map's {_items(places)} failed{where}: the process {how_it_ended(what)}."
    text = f"{what.type_name}: {what.text[:200]}".removesuffix(": ").rstrip(".")
    return f"The map's {_items(places)} failed{where} with {text}."


def _items(places: Sequence[int]) -> str:
    listed = spans(places)
    return f"item{'s' * (len(places) > 1)} {listed if len(listed) < 200 else listed[:200].rpartition(',')[0] + ', ...'}"
