"""Runs another program's load against a server, and keeps what that program writes."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx

from profiler.capture.client import Load
from profiler.capture.process import KeptProcess
from profiler.capture.server import LogPump
from profiler.core.errors import MachineError
from profiler.core.evidence import LoadTrace
from profiler.core.figures import Phase
from profiler.core.redaction import Redactor
from profiler.core.workload import PLACEHOLDER
from profiler.store.workloads import COMMAND_LOG


def fill_in(command: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Replace each `{name}` that `values` has. Other braces stay, since an argument may be JSON."""
    return [PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word) for word in command]


class _LastLine:
    """Follows a program's output, whose last line usually says why it failed."""

    phase = Phase.WORKLOAD
    text = ""

    def feed(self, line: str) -> bool:
        self.text = line.strip() or self.text
        return False


@dataclass(kw_only=True)
class LoadGenerator(Load):
    command: Sequence[str]
    env: Mapping[str, str]
    folder: Path
    redactor: Redactor
    grace_s: float

    def run(self) -> LoadTrace:
        self.folder.mkdir(parents=True)
        last_line = _LastLine()
        try:
            self._process = KeptProcess(self.command, self.env, self.grace_s)
        except MachineError as error:
            (self.folder / COMMAND_LOG).write_text(f"{self.redactor.text(str(error))}\n", "utf-8")
            return LoadTrace(command_error=str(error))
        with ExitStack() as stack:
            stack.callback(self._redact_files)  # even an interrupted run leaves its folder behind
            stack.enter_context(self._process)
            path = self.folder / COMMAND_LOG
            log = LogPump(self._process.output, path, last_line, self.redactor, lambda _: None)
            stack.callback(log.finish)
            stack.callback(self._process.stop)
            trace = super().run()
            status = self._process.poll()
        if log.write_error:
            raise log.write_error
        failure = self._failure(status, self.redactor.text(last_line.text))
        return trace.model_copy(update={"command_error": failure})

    async def _send(self, client: httpx.AsyncClient, near_peak: asyncio.Event) -> None:
        while self._process.poll() is None:
            await asyncio.sleep(0.02)

    def _failure(self, status: int | None, last_line: str) -> str | None:
        if status == 0:
            return None
        name = Path(self.command[0]).name
        if status is None:
            return f"{name} did not finish"
        how = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        return f"{name} {how}: {last_line[:300]}" if last_line else f"{name} {how}"

    def _redact_files(self) -> None:
        """A load generator's results often repeat its arguments."""
        for path in self.folder.rglob("*"):
            if path.is_file() and not path.is_symlink() and b"\0" not in (raw := path.read_bytes()):
                text = raw.decode(errors="surrogateescape")
                if (shown := self.redactor.text(text)) != text:
                    path.write_bytes(shown.encode(errors="surrogateescape"))
