"""Where a run's files go. A run appears in the folder whole, or not at all."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from profiler.core.errors import InputError, MachineError
from profiler.core.files import write_atomically
from profiler.core.record import Record

RECORD_FILE = "record.json"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record(self) -> Path:
        return self.path / RECORD_FILE

    @property
    def evidence(self) -> Path:
        return self.path / "evidence.json"

    @property
    def log(self) -> Path:
        return self.path / "engine.log"

    @property
    def samples(self) -> Path:
        return self.path / "samples.csv"

    @property
    def model_config(self) -> Path:
        return self.path / "config.json"

    @property
    def request(self) -> Path:
        """The input of the prediction, for an engine that kvscope did not start."""
        return self.path / "request.json"

    def write_record(self, record: Record) -> None:
        write_atomically(self.record, record.model_dump_json(indent=2) + "\n")

    def empty(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir()


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / ".unfinished"

    def create(self) -> None:
        try:
            self._work.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot keep results in {self.path}: {error.strerror}. Give --out another folder."
            ) from error

    def finished(self, run_id: str) -> RunFolder:
        return RunFolder(self.path / run_id)

    @contextmanager
    def one_writer(self) -> Iterator[None]:
        """Wait for other imports, so that a record cannot change between reading and replacing."""
        self.create()
        try:
            with FileLock(self._work / "import.lock"):
                yield
        except NotImplementedError as error:
            raise self._has_no_locks() from error

    def _has_no_locks(self) -> MachineError:
        return MachineError(
            f"The file system of {self.path} has no locks. Give --out a folder on another, "
            "or have it mounted with flock."
        )

    @contextmanager
    def claim(self, run_id: str) -> Iterator[RunFolder | None]:
        """Yield the folder to work in, or None if another process is measuring this run."""
        draft = RunFolder(self._work / run_id)
        lock = FileLock(self._work / f"{run_id}.lock", timeout=0)
        try:
            try:
                lock.acquire()
            except Timeout:
                yield None
                return
            if draft.record.exists():  # we were killed between finishing it and moving it
                self.publish(draft)
            yield draft
        except NotImplementedError as error:
            raise self._has_no_locks() from error
        except OSError as error:
            if (
                error.errno in (errno.ENOSPC, errno.EDQUOT)
                and lock.is_locked
                and not draft.record.exists()
            ):
                shutil.rmtree(draft.path, ignore_errors=True)  # its log may be what filled the disk
            raise MachineError(
                f"Run {run_id} failed: {error}. Check the free space and permissions of "
                f"{self.path}, then run the same command again to resume."
            ) from error
        finally:
            lock.release()

    def swap_answer(self, search_id: str, run_id: str) -> str | None:
        """Store which run concludes a search. Returns the run that it replaces, if any."""
        note = self._work / f"{search_id}.answer"
        earlier = note.read_text(errors="replace") if note.exists() else run_id
        write_atomically(note, run_id)
        return earlier if earlier != run_id and earlier.isalnum() else None

    def publish(self, draft: RunFolder) -> RunFolder:
        """Move a draft that has its record into place, replacing an earlier attempt."""
        target = self.finished(draft.path.name)
        replaced = draft.path.with_suffix(".replaced")
        if target.path.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            target.path.rename(replaced)
        draft.path.rename(target.path)
        shutil.rmtree(replaced, ignore_errors=True)
        return target


def is_stored_file(path: Path) -> bool:
    """Whether `path` is part of a finished run, which nothing may overwrite."""
    return path.exists() and (path.parent / RECORD_FILE).exists()
