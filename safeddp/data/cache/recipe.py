"""All that a pipeline's cached part depends on, as a table from each value's place to a short text.

It errs towards holding too much, since an edit may change one case in a thousand, which no trial would find.
"""

import contextlib
import enum
import functools
import hashlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set, ValuesView
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import monai
import numpy as np
import torch
from monai.data import CacheDataset, ImageReader

from safeddp.data.cache import NAME, project
from safeddp.data.cache.crops.pipeline import first_random
from safeddp.data.cache.digests import ATOMS, IGNORED, NAMESPACES, content_of, digest, options_of, state_of
from safeddp.distributed import collectives, ranks

# Left out also where no other rank shows that they differ, so that one cache serves any number of ranks.
_OF_THE_LAUNCH = {"rank", "local_rank", "global_rank", "node_rank", "gpu", "device", "world_size", "ngpus_per_node"}
_OF_THE_LAUNCH |= {"distributed", "dist_url", "is_main", "is_master", "is_main_process"}
_OWN_RANK = re.compile(r"\W((local_|global_)?rank|gpu)\W*$")
_LOGGERS = ("loguru", "structlog", "tqdm")
_NOT_AT_WORK = ("__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__")  # in an object that exists
_MAX_DEPTH, _MANY = 100, 1000


class Place(NamedTuple):
    """Where a value is. `options` has the name of each option on the way, and for a dict's entry its other keys."""

    text: str
    options: tuple[tuple[str, Iterable[object] | None], ...] = ()
    depth: int = 0

    def at(self, step: str, *option: tuple[str, Iterable[object] | None]) -> "Place":
        return Place(self.text + step, self.options + option, self.depth + 1)


class Recipe(NamedTuple):
    values: dict[str, str]
    files: dict[str, str]  # the paths of those that are named, by place
    has_own_code: bool
    walk: "_Walk"


def _short(value: object) -> str:
    """Only numbers are shown, since a text may be a password."""
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:20]


class _Walk:
    def __init__(self) -> None:
        self.values: list[tuple[Place, str]] = []
        self.texts: list[tuple[Place, str]] = []
        self.words: set[str] = set()
        self.has_own_code = False
        self._seen: dict[tuple[int, bool], tuple[object, str]] = {}  # with the object, so that its id stays its own

    def unread(self, place: Place) -> list[str]:
        """Return the options on the way that the project's code never names. A dict may be a table, and read whole."""
        return [
            name
            for name, keys in place.options
            if not self._is_named(name) and (keys is None or name in _OF_THE_LAUNCH or not self.words.isdisjoint(keys))
        ]

    def _is_named(self, name: str) -> bool:
        is_computed = "getattr" in self.words  # as in getattr(args, f"{kind}_stats")
        return name in self.words or (is_computed and any(each in name for each in self.words if len(each) > 3))

    def _note(self, place: Place, value: object) -> None:
        self.values.append((place, _short(value)))

    def _is_own(self, place: Place, module: object) -> bool:
        version = project.library_version(str(module))
        self.has_own_code |= version != ""
        if version:
            self._note(place.at(" (its library's version)"), version)
        return version is None

    def _is_new(self, value: object, place: Place, is_whole: bool = True) -> bool:
        first = self._seen.setdefault((id(value), is_whole), (value, place.text))[1]
        if first != place.text:
            self._note(place, ("the same as", first))
        return first == place.text

    def add(self, value: Any, place: Place) -> None:
        if isinstance(value, IGNORED) or place.depth > _MAX_DEPTH or value is os.environ:
            return
        if str(type(value).__module__).partition(".")[0] in _LOGGERS:
            return
        if isinstance(value, ATOMS):
            self._add_atom(value, place)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OU":
            self.add(value.tolist(), place)
        elif isinstance(value, (np.ndarray, torch.Tensor)):
            self._note(place, digest((value, np.ma.getmask(value) if np.ma.isMaskedArray(value) else None)))
        elif isinstance(value, (Sequence, Set, Mapping, ValuesView)):
            if self._is_new(value, place):
                self._add_container(value, place)
                del self._seen[id(value), True]  # whether two equal ones are one depends on how they were made
        elif isinstance(value, type):
            self.add_class(value, place, is_whole=True)
        elif isinstance(value, (MethodType, BuiltinMethodType)):
            self._note(place, value.__name__)
            self.add(value.__self__, place.at(".__self__"))
            self.add(getattr(value, "__func__", None), place.at(".__func__"))
        elif self._is_new(value, place):
            if isinstance(value, FunctionType):
                self._add_function(value, place)
            elif isinstance(value, ModuleType):
                self._add_module(value, place)
            else:
                self._add_object(value, place)

    def _add_atom(self, value: Any, place: Place) -> None:
        self._note(place, "cuda" if isinstance(value, str) and re.fullmatch(r"cuda:\d+", value) else value)
        if isinstance(value, (str, os.PathLike)):
            self.texts.append((place, os.fsdecode(value)))
        if isinstance(value, enum.Enum) and project.is_own(type(value)) and self._is_new(value, place.at(".enum")):
            self.add_class(type(value), place.at(".__class__"))
            self._add_attributes({name: each for name, each in vars(value).items() if name[:2] != "__"}, place)

    def _add_container(self, value: Any, place: Place) -> None:
        start = len(self.values)
        self.add_class(type(value), place)
        if project.is_own(type(value)) and getattr(value, "__dict__", value) is not value:
            self._add_attributes(vars(value), place, are_options=True)
        if isinstance(value, Mapping):
            keys, entries = set(value), _entries(value)
            is_table = all(isinstance(each, (str, os.PathLike)) and os.path.isfile(each) for each in entries.values())
            for key, each in entries.items():
                step = f"[{key!r}]" if isinstance(key, ATOMS) else f"[{digest(key)[:20]}]"
                self.add(each, place.at(step, *[(key, keys)] * (isinstance(key, str) and not is_table)))
            self.add(value.default_factory if isinstance(value, defaultdict) else None, place.at(".default_factory"))
        else:
            is_unordered = isinstance(value, (set, frozenset))
            for index, each in enumerate(sorted(value, key=digest) if is_unordered else value):
                self.add(each, place.at(f"[{index}]"))
        if len(value) > _MANY:
            self.values[start:] = [(place, _short([(where.text, text) for where, text in self.values[start:]]))]

    def _add_attributes(self, found: Mapping[str, object], place: Place, are_options: bool = False) -> None:
        for name in sorted(found, key=str):
            self.add(found[name], place.at(f".{name}", *[(name, None)] * are_options))

    def _add_module(self, module: ModuleType, place: Place) -> None:
        if self._is_own(place, module.__name__):
            found = {name: each for name, each in vars(module).items() if not name.startswith("__")}
            self._add_attributes(found, place, are_options=True)
        else:
            self._note(place, module.__name__)

    def _add_function(self, function: FunctionType, place: Place) -> None:
        code = function.__code__
        if self._is_own(place, function.__globals__.get("__name__")):
            self.words |= project.words_in(code)
            self._note(place, [digest(code), *(each.co_varnames for each in project.with_nested(code))])
            used = project.reads(function)
        else:  # it may be a decorator around the project's code
            self._note(place, digest(code))
            used = dict(zip(code.co_freevars, map(content_of, function.__closure__ or ()), strict=True))
        self.add((function.__defaults__, function.__kwdefaults__), place.at(".defaults"))
        for name in sorted(used):
            self.add(used[name], place.at(f" -> {name}"))
        self._add_attributes({name: each for name, each in vars(function).items() if name[:2] != "__"}, place)

    def add_class(self, kind: type, place: Place, is_whole: bool = False) -> None:
        """It `is_whole` if code may call it. An object's constructor has left its effects in the object."""
        self._note(place, kind.__qualname__)
        for base in (each for each in kind.__mro__ if self._is_own(place.at(f" {each.__name__}"), each.__module__)):
            if self._is_new(base, where := place.at(f" in class {base.__name__}"), is_whole):
                members = {
                    name: each.fget if isinstance(each, property) else each
                    for name, each in vars(base).items()
                    if (callable(each) or not name.startswith("__")) and (is_whole or name not in _NOT_AT_WORK)
                }
                self._add_attributes(members, where, _holds_options(kind))

    def _add_object(self, value: Any, place: Place) -> None:
        kind = type(value)
        if "__wrapped__" in dir(value) and not project.is_own(kind):  # as of functools.cache, whose state changes
            self.add(value.__wrapped__, place.at(".__wrapped__"))
        elif isinstance(value, re.Pattern):
            self._note(place, (value.pattern, value.flags))
        elif isinstance(value, torch.jit.ScriptModule):  # which pickle refuses
            code = [re.sub(r"___torch_mangle_\d+\.", "", getattr(each, "code", "")) for each in value.modules()]
            self.has_own_code = True
            self._note(place, (code, digest(value.state_dict())))
        elif isinstance(value, functools.partial):
            self._add_attributes({"func": value.func, "args": value.args, "keywords": value.keywords}, place)
        elif (state := options_of(value) if isinstance(value, ImageReader) else state_of(value)) is not None:
            self.add_class(kind, place)
            if isinstance(state, list) and type(state[0][-1]) is dict and state[0][0] == (kind,) and not any(state[1:]):
                state = state[0][-1]
            if type(state) is dict:
                self._add_attributes(state, place, _holds_options(kind))
            else:
                self.add(_without(kind, state), place.at(".state"))


def _entries(table: Mapping[Any, Any]) -> dict[Any, Any]:
    found = dict.fromkeys(table)
    for key in found:
        with contextlib.suppress(Exception):  # a configuration may have entries that are not set yet
            found[key] = table[key]
    return found


def _without(kind: type, state: Any) -> Any:
    """A pickle names the object's class, which would count here as one that code calls."""
    if isinstance(state, list):
        return [[each for each in state[0][0] if each is not kind], *state[0][1:], *state[1:]]
    return state


def _holds_options(kind: type) -> bool:
    """Tell whether only the project's code reads its attributes. A transform's are read by MONAI's too."""
    return all(
        each in (object, *NAMESPACES) or each.__module__ == "argparse" or project.is_own(each) for each in kind.__mro__
    )


_before_calls: dict[str, _Walk] = {}


def _walk(dataset: CacheDataset, version: object) -> _Walk:
    walk, compose = _Walk(), dataset.transform
    settings = {
        "MONAI's version": monai.__version__,
        "MONAI's settings for metadata": (monai.data.get_track_meta(), monai.config.USE_META_DICT),
        "as_contiguous": dataset.as_contiguous,
        "cache_version": digest(version),
        "the Compose's options": {name: each for name, each in sorted(vars(compose).items()) if name != "transforms"},
    }
    for name, each in settings.items():
        walk.add(each, Place(name))
    walk.add_class(type(compose), Place("the Compose"))
    for number, each in enumerate(compose.transforms[: first_random(compose)], 1):
        walk.add(each, Place(f"transform {number} ({type(each).__name__})"))
    walk._seen.clear()
    return _before_calls.get(_short([(place.text, text) for place, text in walk.values]), walk)


def forget_calls(dataset: CacheDataset, version: object, recipe: Recipe) -> None:
    """Call after the fill. What it has left in the transforms, such as a count, must not change a later key."""
    _before_calls[_short([(place.text, text) for place, text in _walk(dataset, version).values])] = recipe.walk


def recipe_of(dataset: CacheDataset, version: object = None, has_trial: bool = False) -> Recipe:
    """Collective. An option that no code names is left out if it differs between ranks, as `args.rank` does.

    The rank itself is left out even if code names it, as for logging, where a trial will compare the ranks' results.
    """
    made: list[Recipe] = []
    numbers = (repr(ranks.context().rank), repr(ranks.context().local_rank)) if has_trial else ()

    def describe() -> tuple[str, dict[str, str]]:
        walk = _walk(dataset, version)
        values: dict[str, str] = {}
        spare = {}
        for place, text in walk.values:
            unread = walk.unread(place)
            is_of_launch = any(place.text.rstrip("']").endswith(name) for name in _OF_THE_LAUNCH.intersection(unread))
            if not (is_of_launch or (text in numbers and _OWN_RANK.search(place.text))):
                text = values[place.text] = _short((values[place.text], text)) if place.text in values else text
                spare.update({place.text: text} if unread else {})
        # A file that an unread option names, such as a checkpoint, would rebuild the cache at each restart.
        texts = [(place.text, text) for place, text in walk.texts if walk.has_own_code and not walk.unread(place)]
        files = {place: text for place, text in texts if os.path.isfile(text) and not text.endswith(".log")}
        made.append(Recipe(values, files, walk.has_own_code, walk))
        return _short([each for each in values.items() if each[0] not in spare]), spare

    found = collectives.exchange(describe, NAME)
    essence, own = found[ranks.world()[0]]
    for place, text in own.items():
        if any(theirs.get(place) != text for each, theirs in found if each == essence):
            del made[0].values[place]
    return made[0]


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Name the values that differ, but not those inside one that does."""
    found: list[str] = []
    for place in {**new, **old}:
        if old.get(place) != new.get(place) and not (
            found and place.startswith((f"{found[-1]}.", f"{found[-1]} ", f"{found[-1]}["))
        ):
            found.append(place)
    moved = (place for place, before in zip(new, old, strict=False) if place != before)
    return found or [f"the position of {place}" for place in itertools.islice(moved, 1)]
