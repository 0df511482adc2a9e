"""`map_cases`."""

import contextlib
import hashlib
import os
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from safeddp.data.cache.disk.case_names import CaseNames
from safeddp.data.loaders.api import length_of
from safeddp.data.loaders.case_lists import CaseList, Index, case_at, difference, names_in
from safeddp.data.loaders.costs import Cost, agreed_costs
from safeddp.distributed import collectives, ranks
from safeddp.distributed.collectives import MAP_CASES
from safeddp.distributed.gathering import compact
from safeddp.distributed.teamwork import Team
from safeddp.errors import SafeDDPError
from safeddp.inference import results
from safeddp.inference.claims import Claims, loaded
from safeddp.inference.dependencies import digests_of
from safeddp.inference.records import Records
from safeddp.model import progress as training
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils import pickling
from safeddp.utils.messages import some
from safeddp.utils.tree import to_device

_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|broadcast|barrier|reduce|gather|scatter)")


def _name(dataset: Any, index: int) -> str:
    return next((f"{index} ({each})" for each in names_in(case_at(dataset, index))), str(index))


@dataclass
class _Folder:
    """What rank 0 has found in `out`."""

    records: Records
    keys: list[str]  # of the cases' entries in the list
    inputs: list[str]  # digests of the state of the files that they name
    skipped: set[int] = field(default_factory=set)


def _identify(dataset: Any, out: Path, resume: bool) -> _Folder:
    folder, names, seen = _Folder(Records(out), [], []), CaseNames((), False, out), Counter[str]()
    for index in range(len(dataset)):
        case = case_at(dataset, index, may_guess=False)
        key, _, inputs = (f"index{index}-" if isinstance(case, Index) else names.name_of(case)).partition("-")
        if resume and (seen[key] or isinstance(case, Index)):
            problem = (
                f"case {_name(dataset, index)} is listed just as case {folder.keys.index(key)} is"
                if seen[key]
                else f"only its code knows what this {type(dataset).__name__} loads"
            )
            raise SafeDDPError(
                f"Cases that cannot be told apart cannot resume, and {problem}. Give a list with each case's own name "
                "or paths, and load in the function, or use monai.data.Dataset(cases, transform=load)."
            )
        folder.keys.append(f"{key}-{seen[key]}" if seen[key] else key)
        folder.inputs.append(inputs)
        seen[key] += 1
    return folder


def _agree(
    dataset: Any, out: Path | None, resume: bool, depends_on: Any, workers: object, cost: Cost
) -> dict[str, str]:
    """Collective. Check that the ranks ask for the same, and return the digests of `depends_on`."""

    def describe() -> tuple[CaseList | None, dict[str, object], dict[str, str]]:
        length = length_of(dataset, "map_cases")
        digests = digests_of(depends_on, out.resolve()) if out else {}
        if resume and not (out and digests):
            raise SafeDDPError(
                "resume=True needs out=, and in depends_on= the models, files and options that decide the results."
            )
        if not (isinstance(workers, int) and workers >= 0):
            raise SafeDDPError(f"num_workers must be a whole number, 0 or more, but it is {workers!r}.")
        options: dict[str, object] = {"out": out and str(out), "resume": bool(resume), "kind of cost": cost is not None}
        options.update({name: f"digest {each[:8]}" for name, each in digests.items()})
        return CaseList.of(dataset, length) if ranks.world()[1] > 1 else None, options, digests

    lists, options, digests = zip(*collectives.exchange(describe, MAP_CASES), strict=True)
    if all(lists) and (found := difference(dict(enumerate(lists)), MAP_CASES)):
        raise SafeDDPError(found.text[0].upper() + found.text[1:])
    for name, values in collectives.by_name(options, None).items():
        collectives.require_same(values, f"{MAP_CASES} needs the same {name} on every rank.")
    return dict(digests[0])


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Refuse collectives, also where no monitor would."""

    def check(original: Function, group: dist.ProcessGroup, /, *args: object, **kwargs: object) -> object:
        if group.size() > 1:
            collectives.require_allowed(original.__name__.strip("_").replace("allg", "all_g").replace("allr", "all_r"))
        return original(group, *args, **kwargs)

    with collectives.forbidden(MAP_CASES), Patcher() as patch:
        for name in filter(_COLLECTIVE.match, list(vars(dist.ProcessGroup)) if ranks.has_group() else ()):
            patch.wrap(dist.ProcessGroup, name, check)
        yield


class _Work:
    """One rank's cases."""

    def __init__(self, function: Callable[..., object], dataset: Any, team: Team, folder: _Folder | None) -> None:
        self._function, self._dataset, self._team, self._folder = function, dataset, team, folder

    def _do(self, index: int, load: Callable[[], object]) -> bytes:
        if self._folder is None:
            result = compact(self._function(load()))
            try:
                return pickling.dumps(result)
            except Exception as error:
                raise SafeDDPError(f"The result cannot be pickled, so it cannot be stored: {error}") from None

        def claim(file: str) -> str | None:
            key = f"file/{hashlib.sha256(os.fsencode(file)).hexdigest()[:32]}"
            first = int(self._team.store.compare_set(key, "", str(index)))
            return None if first == index else _name(self._dataset, first)

        records, key = self._folder.records, self._folder.keys[index]
        with records.folder_for(key) as folder:
            result = to_device(compact(self._function(load(), folder)), torch.device("cpu"))
            return records.commit(key, self._folder.inputs[index], result, claim)

    def run(self, claims: Claims, num_workers: int) -> dict[int, bytes | tuple[int, str]]:
        """Return each case's result, or the number of its failure in the job and its traceback."""
        outcomes: dict[int, bytes | tuple[int, str]] = {}
        with _alone():
            for index, load in loaded(self._dataset, claims, num_workers):
                try:
                    outcomes[index] = self._do(index, load)
                except (Exception, SystemExit):  # a rank that just exits would be waited for
                    text = f"on rank {ranks.world()[0]}:\n{traceback.format_exc().rstrip()}"
                    outcomes[index] = self._team.store.add("tracebacks", 1), text
                    self._require_usable(index, text)
                claims.note(index, has_failed=isinstance(outcomes[index], tuple))
        return outcomes

    def _require_usable(self, index: int, text: str) -> None:
        if self._folder is not None:
            self._folder.records.require_own()
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            raise SafeDDPError(f"Its GPU is broken since case {_name(self._dataset, index)} failed {text}") from None


def _failure(dataset: Any, failed: dict[int, tuple[int, str]], left: int, out: Path | None) -> SafeDDPError:
    first, names = min(failed, key=failed.__getitem__), [_name(dataset, each) for each in sorted(failed)]
    rest = f" It ended early, with {left} not tried, since the cheapest case failed too." if left else ""
    kept = f" What is done is kept in {out}, and resume=True does the rest." if out else ""
    return SafeDDPError(
        f"In {MAP_CASES}, {len(failed)} of {len(dataset)} cases failed: {some(names, 20)}.{rest}{kept}\n"
        f"The first was case {_name(dataset, first)}, {failed[first][1]}"
    )


def map_cases(
    function: Callable[..., object],
    dataset: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    depends_on: Any = (),
    cost: Cost = "files",
    num_workers: int = 0,
    progress: bool = True,
) -> list[Any] | None:
    """Collective. Call `function(dataset[i])` once for each case, on whichever rank is free, the costliest first.

    A case that fails does not stop the others. At the end, every rank then raises one error that names those cases.

    Args:
        function: It gets one case, with no batch axis, and may make no collective call.
        dataset: A list or a map-style dataset, the same on every rank.
        out: A folder that all ranks see. The call is then `function(case, folder)`. What it writes under `folder`
            appears under `out` once it has returned, and its result is recorded there, with paths that lead to `out`.
        resume: Skip the cases that an earlier run has finished in `out`, and return their results. A case whose input
            files have changed, or whose outputs are gone, is done again. A skipped case adds nothing to a metric
            that the function updates, so return the scores. It needs a list, or a MONAI dataset made from one.
        depends_on: The models, transforms, files and plain values that decide the results. A resume needs the same.
        cost: One number for each case, or "files" for the sizes of the files that it names, or None for their order.
        num_workers: With 1, a process loads the rank's next case meanwhile. With more, two take turns.
        progress: Show one progress bar.

    Returns:
        The results in the dataset's order, on every rank, with tensors on the CPU. None if the script has called
        `should_stop`, and a signal has left cases undone.

    Example:
        rows = safeddp.map_cases(segment, test_set, out="predictions", resume=True, depends_on=models)
    """
    shown = None if out is None else Path(out).expanduser()
    digests = _agree(dataset, shown, resume, depends_on, num_workers, cost)
    costs = [0.0] * len(dataset) if cost is None else agreed_costs(cost, dataset, MAP_CASES, needs_files=False)
    outcomes: dict[int, Any] = {}
    with contextlib.ExitStack() as closing:

        def open_folder() -> _Folder | None:
            if shown is None or ranks.world()[0] != 0:
                return None
            found = _identify(dataset, shown.resolve(), resume)
            closing.callback(found.records.close)
            found.records.open(resume, digests)
            outcomes.update(found.records.read(found.keys, found.inputs, lambda index: _name(dataset, index)))
            found.skipped = set(outcomes)
            return found

        folder = collectives.exchange(open_folder, MAP_CASES)[0] if shown else None
        if folder is not None:
            collectives.exchange(folder.records.require_own, MAP_CASES)
        skipped = folder.skipped if folder else set()
        # One that an earlier run began may be what killed it.
        was_begun = [key in folder.records.begun for key in folder.keys] if folder else [False] * len(costs)
        order = sorted(set(range(len(costs))) - skipped, key=lambda each: (was_begun[each], -costs[each], each))
        cheapest = (
            None if skipped else min(reversed(order), key=lambda each: (was_begun[each], costs[each]), default=None)
        )
        team = Team(MAP_CASES, len(order) * (ranks.world()[0] == 0), "Cases" if progress else None, len(skipped))
        work, claims = _Work(function, dataset, team, folder), Claims(team, order, cheapest)
        reports = team.run(lambda: ({**outcomes, **work.run(claims, num_workers)}, bool(training.stop_signals)))
    outcomes = {index: outcome for own, _ in reports for index, outcome in own.items()}
    failed = {index: outcome for index, outcome in outcomes.items() if isinstance(outcome, tuple)}
    if len(outcomes) < len(costs) and any(is_stopping for _, is_stopping in reports):
        return None
    if failed:
        raise _failure(dataset, failed, len(costs) - len(outcomes), shown)
    stored = map(outcomes.pop, range(len(costs)))
    return [results.decode(each, shown) if shown else pickling.loads(each) for each in stored]
