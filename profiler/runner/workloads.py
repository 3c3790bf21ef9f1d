"""Puts a ready server through its workloads, so that each finds it warm, idle and uncached."""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from profiler.capture.client import Burst, prompts_of
from profiler.capture.load_generator import LoadGenerator, fill_in
from profiler.capture.server import Server
from profiler.core.evidence import Ending, LoadReading, LoadTrace
from profiler.core.redaction import Redactor
from profiler.core.workload import CommandWorkload, Workload
from profiler.runner.commands import command_environment
from profiler.runner.planned_run import PlannedRun
from profiler.store import RunFolder
from profiler.store.workloads import command_folder

_WARM_UP = Workload(concurrency=1, prompt_tokens=(8,), output_tokens=2)
"""Some kernels are compiled at the first prefill or decode. It fills no block to be cached."""
_IDLE_WAIT_S = 30
_IDLE_CHECK_S = 0.05


@dataclass
class WorkloadRunner:
    run: PlannedRun
    server: Server
    folder: RunFolder
    """The run's own folder, whichever start this is."""
    model: str
    """As the engine was given it."""
    env: Mapping[str, str]
    """The server's."""
    redactor: Redactor
    clock: Callable[[], float]
    tick: Callable[[], None]
    traces: list[LoadTrace] = field(default_factory=list)

    def run_from(self, first: int) -> Ending:
        """Run the workloads from position `first` on, for as long as the server lasts."""
        workloads = self.run.spec.workloads
        # An error is no reason to stop: a command may test a model that has no completions.
        if ending := self._ending_after(self._burst(_WARM_UP, len(workloads))):
            return ending
        for position, workload in enumerate(workloads[first:], first):
            before = self._wait_until_idle()
            reset_error = self._reset_prefix_cache() if position > first else None
            if isinstance(workload, Workload):
                trace = self._burst(workload, position)
            else:
                trace = self._command(workload, position)
            setup = {"before": before, "reset_error": reset_error}
            self.traces.append(self._redacted(trace.model_copy(update=setup)))
            if ending := self._ending_after(trace):
                return ending
        return Ending.STOPPED

    def _redacted(self, trace: LoadTrace) -> LoadTrace:
        """An error may repeat the request or the command."""

        def shown(text: str | None) -> str | None:
            return text and self.redactor.text(text)

        exchanges = tuple(
            each.model_copy(update={"error": shown(each.error)}) for each in trace.exchanges
        )
        return trace.model_copy(
            update={"exchanges": exchanges, "command_error": shown(trace.command_error)}
        )

    def _ending_after(self, trace: LoadTrace) -> Ending | None:
        if trace.timed_out:
            return Ending.TIMED_OUT
        return None if self.server.is_serving() else Ending.DIED

    def _is_server_running(self) -> bool:
        self.tick()
        return self.server.process.poll() is None

    def _wait_until_idle(self) -> LoadReading | None:
        """Return the last reading, or None if the server gives none."""
        deadline = time.monotonic() + _IDLE_WAIT_S
        while True:
            reading = self.server.client.read_load(self.run.engine.reader)
            if reading is None or not reading.requests or time.monotonic() > deadline:
                return reading
            self.tick()
            time.sleep(_IDLE_CHECK_S)

    def _reset_prefix_cache(self) -> str | None:
        """Return why it was not reset."""
        launcher = self.run.engine.launcher
        if launcher.prefix_cache_reset is None:
            return f"{self.run.engine.title} has no route for that"
        try:
            answer = self.server.client.fetch(
                replace(launcher.prefix_cache_reset, headers=self._headers)
            )
        except ConnectionError as error:
            return str(error)
        return None if launcher.was_reset(answer) else "the server refused"

    @cached_property
    def _api_key(self) -> str | None:
        return self.run.engine.launcher.api_key(self.server.command, self.env)

    @property
    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}

    @property
    def _watching(self) -> dict[str, Any]:
        return {
            "url": self.server.url,
            "reader": self.run.engine.reader,
            "timeout_s": self.run.spec.timeouts.workload,
            "clock": self.clock,
            "keep_going": self._is_server_running,
        }

    def _burst(self, workload: Workload, position: int) -> LoadTrace:
        launcher, config = self.run.engine.launcher, self.run.config or {}
        prompts = prompts_of(workload, config.get("vocab_size"), seed=position)
        requests = [
            (
                replace(launcher.completion(self.model, prompt, output), headers=self._headers),
                output,
            )
            for prompt, output in zip(prompts, workload.output_lengths, strict=True)
        ]
        return Burst(requests=requests, **self._watching).run()

    def _command(self, workload: CommandWorkload, position: int) -> LoadTrace:
        folder, address = self.folder.path / command_folder(position), urlsplit(self.server.url)
        shutil.rmtree(folder, ignore_errors=True)  # from a try whose port was taken
        values = {
            "url": self.server.url,
            "host": str(address.hostname),
            "port": str(address.port),
            "model": self.model,
            "output_dir": os.fspath(folder.absolute()),
        }
        env = command_environment(self.run)
        env |= {"OPENAI_API_KEY": self._api_key} if self._api_key else {}
        return LoadGenerator(
            command=fill_in(workload.command, values),
            env=env,
            folder=folder,
            redactor=Redactor(
                self.run.spec.env, (*self.server.command, *workload.command), inherited=env
            ),
            grace_s=self.run.spec.timeouts.shutdown,
            **self._watching,
        ).run()
