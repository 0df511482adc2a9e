"""The output folder of `map_cases`, and its record of results. It takes no lock, and relies only on atomic renames.

.safeddp/run.json      The format's version, and the digests of `depends_on`.
.safeddp/begun/<key>   A case was begun. Once it has outputs, this is its record, which says whose they are.
.safeddp/done/<key>    The record, once all outputs are in place: a line of JSON, and then the result.
.safeddp/work/<job>/   Where a job writes. All else is renamed from here, so without it a job can change nothing.
"""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from safeddp.errors import SafeDDPError
from safeddp.inference import results
from safeddp.system.temporary import pid_namespace
from safeddp.utils.messages import some

FORMAT_VERSION = 1
_OWN = ".safeddp"


def _process_name(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return f"{pid_namespace()}-{pid}-{process.create_time() - psutil.boot_time():.0f}"
    return ""


def _names_in(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if not name.startswith(".")] if folder.is_dir() else []


def _move(source: Path, target: Path) -> None:
    """A new folder, such as a DICOM series, appears whole."""
    try:
        os.replace(source, target)
    except OSError:
        if not (source.is_dir() and target.is_dir()):
            raise
        for name in os.listdir(source):
            _move(source / name, target / name)


def _files_in(folder: Path) -> Iterator[Path]:
    for each in folder.iterdir():
        yield from _files_in(each) if each.is_dir() and not each.is_symlink() else [each]


@dataclass
class Records:
    """Rank 0 makes and opens it, and then each rank has a copy."""

    out: Path  # resolved
    job: str = field(default_factory=lambda: f"{_process_name(os.getpid())}-{secrets.token_hex(4)}")
    files: dict[str, list[str]] = field(default_factory=dict)  # by key, the outputs of earlier runs
    writers: dict[str, list[str]] = field(default_factory=dict)  # the reverse
    begun: set[str] = field(default_factory=set)
    finished: dict[str, str] = field(default_factory=dict)  # by key, the names of this job's cases that are skipped

    @property
    def work(self) -> Path:
        return self.out / _OWN / "work" / self.job

    def _record(self, state: str, key: str) -> Path:
        return self.out / _OWN / state / key

    def _write(self, path: Path, content: bytes) -> None:
        with open(temporary := self.work / "records" / path.name, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)

    def _check(self, resume: bool, depends_on: Mapping[str, str]) -> bool:
        """Return whether the folder holds an earlier run, which may be resumed."""
        begun = (self._record("begun", key) for key in _names_in(self.out / _OWN / "begun"))
        if not (_names_in(self.out / _OWN / "done") or any(each.stat().st_size for each in begun)):
            return False
        if not resume:
            raise SafeDDPError(
                f"{self.out} holds an earlier run. Pass resume=True to go on with it, or choose another out."
            )
        try:
            earlier = json.loads((self.out / _OWN / "run.json").read_bytes())
            is_newer, then = earlier["version"] > FORMAT_VERSION, dict(earlier.get("depends_on", {}))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SafeDDPError(
                f"{self.out / _OWN / 'run.json'} cannot be read ({error!r}). Choose another out."
            ) from None
        if is_newer:
            raise SafeDDPError(f"{self.out} has records of format {earlier['version']}, which need a newer safeddp.")
        if changed := [name for name in {**depends_on, **then} if depends_on.get(name) != then.get(name)]:
            raise SafeDDPError(
                f"The run in {self.out} cannot be resumed, since {some(changed, 4)} differs from what it had, and the "
                "results would be a mixture. Give the same, or choose another out."
            )
        return True

    def open(self, resume: bool, depends_on: Mapping[str, str]) -> None:
        """Refuse beside a job that is seen to run. Any other job is shut out, since only time would tell if it does."""
        self._check(resume, depends_on)  # first, so that a job which is refused disturbs no other
        for folder in self.work / "records", self.out / _OWN / "begun", self.out / _OWN / "done":
            folder.mkdir(parents=True, exist_ok=True)
        others = [name for name in _names_in(self.work.parent) if name != self.job]
        for name in others:
            pid = "".join(name.split("-")[1:2])
            if pid.isdecimal() and int(pid) != os.getpid() and name.rpartition("-")[0] == _process_name(int(pid)):
                raise SafeDDPError(
                    f"Another job, process {pid}, is writing to {self.out}. Wait, or choose another out."
                )
        for name in others:
            with contextlib.suppress(FileNotFoundError):
                os.rename(self.work.parent / name, self.work / name)
            shutil.rmtree(self.work / name, ignore_errors=True)
        if not self._check(resume, depends_on):
            run = {"version": FORMAT_VERSION, "depends_on": depends_on}
            self._write(self.out / _OWN / "run.json", json.dumps(run, indent=1).encode())

    def close(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    def read(self, keys: Sequence[str], inputs: Sequence[str], names: Callable[[int], str]) -> dict[int, bytes]:
        """Return the results that still hold, by the case's index."""
        indices, found = {key: index for index, key in enumerate(keys)}, {}
        self.begun = set(_names_in(self.out / _OWN / "begun"))
        for state, listed in ("done", _names_in(self.out / _OWN / "done")), ("begun", self.begun):
            for key in listed:
                line, _, result = self._record(state, key).read_bytes().partition(b"\n")
                try:
                    head = json.loads(line)
                    files = [str(each) for each in (*head["files"], *head["older"])]
                    is_whole = state == "done" and head["bytes"] == len(result) and key in indices
                    is_current = is_whole and head["inputs"] == inputs[indices[key]]
                except (ValueError, KeyError, TypeError):  # an empty mark, or damage
                    continue
                if any(os.path.isabs(each) or ".." in Path(each).parts for each in files):
                    continue
                self.files[key] = [*self.files.get(key, ()), *files]
                if is_current and all(os.path.lexists(self.out / each) for each in head["files"]):
                    found[indices[key]], self.finished[key] = result, names(indices[key])
        for key, files in self.files.items():
            for file in files:
                self.writers.setdefault(file, []).append(key)
        return found

    def require_own(self) -> None:
        if not (self.work / "records").is_dir():
            raise SafeDDPError(
                f"Another job has taken {self.out} over, or this rank cannot see it. It must be a shared folder."
            )

    @contextlib.contextmanager
    def folder_for(self, key: str) -> Iterator[Path]:
        try:
            (folder := self.work / key).mkdir()
            self._record("begun", key).open("ab").close()
            yield folder
        finally:
            shutil.rmtree(self.work / key, ignore_errors=True)

    def commit(self, key: str, inputs: str, result: object, claim: Callable[[str], str | None]) -> bytes:
        """Put a case's outputs in place, and record it. `claim` returns any other case of this job that has a path."""
        folder = self.work / key
        encoded = results.encode(result, folder, self.out)
        files = [str(each.relative_to(folder)) for each in _files_in(folder)]
        for file in files:
            self._require_free(key, file, claim)
            if not (folder / file).is_symlink():
                with open(folder / file, "rb") as opened:
                    os.fsync(opened.fileno())  # where a full disk on NFS shows
            elif (target := (folder / file).readlink()).is_relative_to(folder):
                (folder / file).unlink()
                (folder / file).symlink_to(os.path.relpath(target, (folder / file).parent))
        older = sorted(set(self.files.get(key, ())).difference(files))
        head = {"inputs": inputs, "files": files, "older": older, "bytes": len(encoded)}
        self._write(self._record("begun", key), f"{json.dumps(head)}\n".encode() + encoded)
        self._record("done", key).unlink(missing_ok=True)
        for other in {other for file in files for other in self.writers.get(file, ())} - {key}:
            with contextlib.suppress(FileNotFoundError):  # its result would stand beside this case's file
                os.replace(self._record("done", other), self._record("begun", other))
        for file in older:
            if set(self.writers[file]) == {key} and claim(file) is None:
                (self.out / file).unlink(missing_ok=True)
        for name in os.listdir(folder):
            _move(folder / name, self.out / name)
        os.replace(self._record("begun", key), self._record("done", key))
        return encoded

    def _require_free(self, key: str, file: str, claim: Callable[[str], str | None]) -> None:
        skipped = [self.finished[each] for each in self.writers.get(file, ()) if each in self.finished]
        if other := next(iter(skipped), None) or claim(file):
            raise SafeDDPError(f"This case writes {file}, and so does the case {other}. Give each a name of its own.")
        if Path(file).parts[0] == _OWN or (file not in self.writers and os.path.lexists(self.out / file)):
            raise SafeDDPError(
                f"This case would replace {self.out / file}, which no run of map_cases() wrote. Move it, or choose "
                "another out."
            )
