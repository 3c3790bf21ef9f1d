"""Starts a run's server, saves its evidence, and reports on that while it runs."""

import json
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from profiler.capture.sampler.client import Sampler
from profiler.capture.server import Server
from profiler.core.evidence import Ending, Evidence, LoadTrace, Mark
from profiler.core.figures import Phase
from profiler.core.files import write_atomically
from profiler.core.record import Record
from profiler.core.redaction import Redactor
from profiler.core.version import VERSION
from profiler.runner.commands import check_programs
from profiler.runner.planned_run import PlannedRun
from profiler.store import RunFolder
from profiler.store.workloads import start_folder

_IDLE_S = 0.05
"""Long enough for a few samples of the server at rest."""
_PORT_TRIES = 3
_EXIT_WAIT_S = 5
"""How long a server that failed under load gets to print its reason and exit."""


class Progress:
    """Reports nothing; a subclass overrides what it shows. Each run calls from its own thread."""

    def message(self, text: str) -> None:
        """A note, or a step of an engine's installation."""

    def run_started(self, run: PlannedRun, position: int, total: int) -> None:
        """`position` counts from 1."""

    def engine_launched(self) -> None:
        """Called while the engine starts, when slow preparations cost no time."""

    def run_advanced(self, run: PlannedRun, phase: Phase, used_bytes: int | None) -> None:
        """Called many times a second."""

    def run_finished(self, record: Record, was_measured_now: bool) -> None:
        """Also called for a run that an earlier sweep finished."""

    def paused(self) -> AbstractContextManager[None]:
        """For printing something else to the same terminal."""
        return nullcontext()


class SweepStoppedError(Exception):
    """The sweep was told to stop."""


@dataclass(frozen=True)
class Supervision:
    progress: Progress
    stop: threading.Event
    locks: Sequence[int] = ()
    """The locks on the run's GPUs."""

    def check(self) -> None:
        if self.stop.is_set():
            raise SweepStoppedError


def measure(
    run: PlannedRun, folder: RunFolder, supervision: Supervision, may_restart: bool = True
) -> None:
    """Fill `folder` with a run's evidence. Workloads that outlast a server get another start."""
    if not run.skip_reason:
        check_programs(run)
    first = latest = _capture_start(run, folder, supervision, number=0, first_workload=0)
    done, restarts = len(first.loads), 0
    # A server that failed before any workload would only do so again.
    while may_restart and latest.loads and done < len(run.spec.workloads):
        supervision.progress.message(
            f"Workload {done} of run {run.id} failed. Starting the server again for the rest."
        )
        restarts += 1
        latest = _capture_start(run, folder, supervision, restarts, first_workload=done)
        write_atomically(start_folder(folder, restarts).evidence, latest.model_dump_json(indent=2))
        done += len(latest.loads)
    if run.config is not None:
        write_atomically(folder.model_config, json.dumps(run.config, indent=2))
    first = first.model_copy(update={"restarts": restarts})
    write_atomically(folder.evidence, first.model_dump_json(indent=2))


def _capture_start(
    run: PlannedRun, folder: RunFolder, supervision: Supervision, number: int, first_workload: int
) -> Evidence:
    start_folder(folder, number).path.mkdir(parents=True, exist_ok=True)
    for _ in range(_PORT_TRIES):
        start_folder(folder, number).empty()
        start = _Start(run, folder, supervision, number, first_workload)
        evidence = start.capture()
        if not start.had_port_conflict:
            break
    return evidence


class _Start:
    def __init__(
        self,
        run: PlannedRun,
        folder: RunFolder,
        supervision: Supervision,
        number: int,
        first_workload: int,
    ) -> None:
        self._run = run
        self._run_folder = folder
        self._folder = start_folder(folder, number)
        self._first_workload = first_workload
        self._supervision = supervision
        self._started_at, self._origin = datetime.now(UTC), time.monotonic()
        self._marks: list[Mark] = []
        self._env = run.environment()
        self._redactor = Redactor(
            run.spec.env, run.command(run.spec.model_source), inherited=self._env
        )
        self._problems: dict[str, str] = {}
        self.had_port_conflict = False

    def capture(self) -> Evidence:
        run = self._run
        planned = {
            "id": run.id,
            "kvscope_version": VERSION,
            "started_at": self._started_at,
            "spec": run.shown_spec,
            "engine_version": run.choice.version,
            "launched_settings": run.launch.settings,
            "command": self._redactor.args(run.command(run.spec.model_source)),
            "env": self._redactor.env(
                run.engine.launcher.memory_variables(self._env) | run.launch.env
            ),
            "build": run.build,
            "machine": run.machine,
            "notes": run.launch.notes,
        }
        if run.skip_reason:
            self._problems["start"] = run.skip_reason
            seen: dict[str, Any] = {"ending": Ending.NOT_STARTED}
        else:
            seen = self._observe()
        return Evidence.model_validate(
            planned
            | seen
            | {"duration_s": self._clock(), "marks": self._marks, "problems": self._problems}
        )

    def _clock(self) -> float:
        return round(time.monotonic() - self._origin, 4)

    def _mark(self, phase: Phase) -> None:
        self._marks.append(Mark(time_s=self._clock(), phase=phase))

    def _mark_from_log(self, phase: Phase) -> None:
        # Only a health check makes a server idle, and the phases after that are ours to mark.
        is_over = any(mark.phase in (Phase.IDLE, Phase.SHUTDOWN) for mark in self._marks)
        if phase is not Phase.IDLE and not is_over:
            self._mark(phase)

    def _observe(self) -> dict[str, Any]:
        run, timeouts = self._run, self._run.spec.timeouts
        with (
            self._scratch_files() as (scratch, model),
            Sampler(run.machine.devices, self._folder.samples, origin=self._origin) as sampler,
        ):
            self._mark(Phase.STARTUP)
            with Server(
                run.engine,
                run.command(model),
                self._env,
                self._folder.log,
                timeouts.shutdown,
                self._mark_from_log,
                run.launch.port_variables,
                run.container(Path(model) if run.spec.model_path else None, scratch),
                self._supervision.locks,
                self._redactor,
            ) as server:
                self._tick(server, sampler)
                ending, loads = self._wait_and_load(server, sampler, model)
                exit_status = server.process.poll()
                self.had_port_conflict |= server.is_port_shared()
                self._mark(Phase.SHUTDOWN)
                self._tick(server, sampler)
            if not sampler.is_watching:
                sampler.give_up_on_server("the container's processes cannot be seen from here")
            sampler.wait_for_release(timeouts.release)
        if server.log.write_error:
            raise server.log.write_error
        if server.log.truncation:
            self._problems["log"] = server.log.truncation
        was_ready = any(mark.phase is Phase.IDLE for mark in self._marks)
        self.had_port_conflict |= server.log.port_was_taken and not was_ready
        if self.had_port_conflict:
            ending, loads = Ending.DIED, []
            self._problems["port"] = "Another server took its port on each of three tries."
            for name in run.engine.reader.documents:
                (self._folder.path / name).unlink(missing_ok=True)
        return {
            "command": self._redactor.args(server.command),
            "ending": ending,
            "exit_status": exit_status,
            "sampling": sampler.summary(),
            "load": next(iter(loads), None),
            "later_loads": loads[1:],
        }

    @contextmanager
    def _scratch_files(self) -> Iterator[tuple[Path, str]]:
        """Make what this start alone needs. Yields its folder, and the model for the engine."""
        run, path = self._run, self._run.spec.model_path
        with tempfile.TemporaryDirectory(prefix="kvscope-", ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            self._env |= {each: str(scratch / each.lower()) for each in run.launch.socket_variables}
            if run.spec.compile_cache == "cold":
                self._env |= run.engine.launcher.empty_cache_env(scratch)
            if path is None or path.is_dir() or run.config is None:
                yield scratch, run.spec.model_source
                return
            model_folder = scratch / path.stem  # engines take a folder, not a config file
            model_folder.mkdir()
            (model_folder / "config.json").write_text(json.dumps(run.config))
            yield scratch, str(model_folder)

    def _tick(self, server: Server, sampler: Sampler) -> None:
        if not sampler.is_watching and (root_pid := server.root_pid()):
            sampler.watch(root_pid)
        self._supervision.check()
        if server.log.write_error:
            raise server.log.write_error
        phase = self._marks[-1].phase
        self._supervision.progress.run_advanced(self._run, phase, sampler.latest_bytes())

    def _wait_and_load(
        self, server: Server, sampler: Sampler, model: str
    ) -> tuple[Ending, list[LoadTrace]]:
        spec = self._run.spec
        self._supervision.progress.engine_launched()
        tick = partial(self._tick, server, sampler)
        if ending := server.wait_until_ready(spec.timeouts.startup, tick):
            return ending, []
        self._mark(Phase.IDLE)
        self.had_port_conflict = server.is_port_shared()
        tick()
        time.sleep(_IDLE_S)
        self._fetch_documents(server)
        loads: list[LoadTrace] = []
        if spec.workloads:
            from profiler.runner.workloads import WorkloadRunner  # httpx has loaded by now

            self._mark(Phase.WORKLOAD)
            runner = WorkloadRunner(
                self._run,
                server,
                self._run_folder,
                model,
                self._env,
                self._redactor,
                self._clock,
                tick,
            )
            ending, loads = runner.run_from(self._first_workload), runner.traces
        else:
            ending = Ending.STOPPED if server.is_serving() else Ending.DIED
        deadline = time.monotonic() + _EXIT_WAIT_S
        while (
            ending is Ending.DIED and server.process.poll() is None and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        return ending, loads

    def _fetch_documents(self, server: Server) -> None:
        for name, call in self._run.engine.reader.documents.items():
            try:
                text = server.client.fetch(call)
            except ConnectionError as error:
                self._problems[name] = str(error)
            else:
                write_atomically(self._folder.path / name, self._redactor.text(text))
