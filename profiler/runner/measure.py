"""How a sweep reports on itself while it runs."""

import json
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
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
from profiler.core.spec import Workload
from profiler.core.version import VERSION
from profiler.runner.planned_run import PlannedRun
from profiler.store import RunFolder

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


def measure(run: PlannedRun, folder: RunFolder, supervision: Supervision) -> None:
    """Fill `folder` with the evidence of one start."""
    for _ in range(_PORT_TRIES):
        folder.empty()
        start = _Start(run, folder, supervision)
        evidence = start.capture()
        if not start.had_port_conflict:
            break
    if run.config is not None:
        write_atomically(folder.model_config, json.dumps(run.config, indent=2))
    write_atomically(folder.evidence, evidence.model_dump_json(indent=2))


class _Start:
    def __init__(self, run: PlannedRun, folder: RunFolder, supervision: Supervision) -> None:
        self._run = run
        self._folder = folder
        self._supervision = supervision
        self._origin = time.monotonic()
        self._marks: list[Mark] = []
        self._env = run.environment()
        self._redactor = Redactor(self._env, run.command(run.spec.model_source))
        self._problems: dict[str, str] = {}
        self.had_port_conflict = False

    def capture(self) -> Evidence:
        run = self._run
        planned = {
            "id": run.id,
            "kvscope_version": VERSION,
            "started_at": datetime.now(UTC),
            "spec": run.shown_spec,
            "engine_version": run.choice.version,
            "launched_settings": run.launch.settings,
            "command": self._redactor.args(run.command(run.spec.model_source)),
            "env": self._redactor.env(
                run.engine.launcher.memory_variables(self._env) | run.launch.env
            ),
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
            ) as server:
                self._tick(server, sampler)
                ending, load = self._wait_and_load(server, sampler, model)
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
            ending, load = Ending.DIED, None
            self._problems["port"] = "Another server took its port on each of three tries."
            for name in run.engine.reader.documents:
                (self._folder.path / name).unlink(missing_ok=True)
        return {
            "command": self._redactor.args(server.command),
            "ending": ending,
            "exit_status": exit_status,
            "sampling": sampler.summary(),
            "load": load,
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
    ) -> tuple[Ending, LoadTrace | None]:
        spec = self._run.spec
        self._supervision.progress.engine_launched()
        tick = partial(self._tick, server, sampler)
        if ending := server.wait_until_ready(spec.timeouts.startup, tick):
            return ending, None
        self._mark(Phase.IDLE)
        self.had_port_conflict = server.is_port_shared()
        tick()
        time.sleep(_IDLE_S)
        self._fetch_documents(server)
        load = self._run_workload(spec.workload, server, sampler, model) if spec.workload else None
        if load and load.timed_out:
            return Ending.TIMED_OUT, load
        if server.is_healthy(timeout_s=10) and server.process.poll() is None:
            return Ending.STOPPED, load
        deadline = time.monotonic() + _EXIT_WAIT_S
        while server.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        return Ending.DIED, load

    def _fetch_documents(self, server: Server) -> None:
        for name, call in self._run.engine.reader.documents.items():
            try:
                text = server.client.fetch(call)
            except ConnectionError as error:
                self._problems[name] = str(error)
            else:
                write_atomically(self._folder.path / name, self._redactor.text(text))

    def _run_workload(
        self, workload: Workload, server: Server, sampler: Sampler, model: str
    ) -> LoadTrace:
        from profiler.capture.client import Load, distinct_prompts

        engine, config = self._run.engine, self._run.config or {}
        key = engine.launcher.api_key(server.command, self._env)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        calls = [
            replace(engine.launcher.completion(model, prompt, output), headers=headers)
            for prompt, output in zip(
                distinct_prompts(workload.prompt_lengths, config.get("vocab_size")),
                workload.output_lengths,
                strict=True,
            )
        ]

        def is_server_running() -> bool:
            self._tick(server, sampler)
            return server.process.poll() is None

        self._mark(Phase.WORKLOAD)
        timeout_s = self._run.spec.timeouts.workload
        trace = Load(
            server.url,
            engine,
            calls,
            min(workload.output_lengths),
            timeout_s,
            self._clock,
            is_server_running,
        ).run()
        return LoadTrace.model_validate_json(self._redactor.text(trace.model_dump_json()))
