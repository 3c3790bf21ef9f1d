"""Requests to a server that kvscope started: single pages, and a workload."""

import asyncio
import json
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import httpx

from profiler.core.evidence import Exchange, LoadReading, LoadTrace
from profiler.core.workload import Workload
from profiler.engines.base.launch import Call
from profiler.engines.base.reading import Reader

_DOCUMENT_TIMEOUT_S = 30

_POLL_INTERVAL_S = 0.25
"""Serving the metrics page slows the server, so it is read often only where use peaks."""
_LAST_TOKENS = 8
_SPECIAL_TOKENS = 10
"""Vocabularies begin with their special tokens."""
_SMALLEST_VOCABULARY = 256


class Client:
    def __init__(self, url: str) -> None:
        # No proxy may stand in between, and loading certificates would only cost time.
        self._http = httpx.Client(base_url=url, trust_env=False, verify=False)

    def close(self) -> None:
        self._http.close()

    def answers(self, path: str, timeout_s: float) -> bool:
        try:
            return self._http.get(path, timeout=timeout_s).is_success
        except httpx.HTTPError:
            return False

    def fetch(self, call: Call) -> str:
        """Raises ConnectionError with the reason."""
        method = "GET" if call.body is None else "POST"
        try:
            response = self._http.request(
                method, call.path, json=call.body, headers=call.headers, timeout=_DOCUMENT_TIMEOUT_S
            )
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise ConnectionError(f"{call.path} failed: {cause}") from error
        if not response.is_success:
            raise ConnectionError(f"{call.path} answered HTTP {response.status_code}")
        return response.text

    def read_load(self, reader: Reader) -> LoadReading | None:
        with suppress(ConnectionError, ValueError):
            return reader.read_load(self.fetch(Call(reader.metrics_path)))
        return None


def prompts_of(workload: Workload, vocab_size: int | None, seed: int) -> list[list[int]]:
    """Token ids that differ right after the shared prefix. Another seed shares no block."""
    tokens = range(_SPECIAL_TOKENS, min(vocab_size or _SMALLEST_VOCABULARY, 20_000))
    generator = random.Random(seed)
    prefix = generator.choices(tokens, k=workload.shared_prefix_tokens)
    firsts = cycle(generator.sample(tokens, min(workload.concurrency, len(tokens))))
    return [
        [*prefix, next(firsts), *generator.choices(tokens, k=length - len(prefix) - 1)]
        for length in workload.prompt_lengths
    ]


@dataclass(kw_only=True)
class Load(ABC):
    """Reads the server's gauges for as long as a subclass sends it requests."""

    url: str
    reader: Reader
    timeout_s: float
    clock: Callable[[], float]
    keep_going: Callable[[], bool]
    """Called between readings. False ends the workload."""
    _exchanges: list[dict[str, Any]] = field(default_factory=list)
    _readings: list[tuple[float, LoadReading]] = field(default_factory=list)
    _abandoned: bool = False

    @abstractmethod
    async def _send(self, client: httpx.AsyncClient, near_peak: asyncio.Event) -> None:
        """Return when the load is over. Setting `near_peak` has the gauges read at once."""

    def run(self) -> LoadTrace:
        began_s = self.clock()
        # A thread of its own, since a notebook's main thread already runs an event loop.
        with ThreadPoolExecutor(1) as pool:
            try:
                timed_out = pool.submit(asyncio.run, self._run()).result()
            finally:
                self._abandoned = True
        return LoadTrace(
            exchanges=tuple(Exchange(**exchange) for exchange in self._exchanges),
            readings=tuple(self._readings),
            timed_out=timed_out,
            began_s=began_s,
            duration_s=round(self.clock() - began_s, 4),
        )

    async def _run(self) -> bool:
        deadline = self.clock() + self.timeout_s
        async with httpx.AsyncClient(
            base_url=self.url,
            trust_env=False,
            verify=False,  # plain HTTP on loopback; loading certificates would only cost time
            timeout=None,
            limits=httpx.Limits(max_connections=None),
        ) as client:
            near_peak = asyncio.Event()
            sending = asyncio.create_task(self._send(client, near_peak))
            watching = asyncio.create_task(self._watch(client, near_peak))
            while self.clock() < deadline and not self._abandoned and self.keep_going():
                if (await asyncio.wait([sending], timeout=0.1))[0]:
                    break
            timed_out = not sending.done() and self.clock() >= deadline
            for task in (sending, watching):
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
            if not self._abandoned:
                await self._read_gauges(client)  # the last preemptions
        return timed_out

    async def _watch(self, client: httpx.AsyncClient, near_peak: asyncio.Event) -> None:
        while True:
            near_peak.clear()
            await self._read_gauges(client)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_INTERVAL_S):
                    await near_peak.wait()

    async def _read_gauges(self, client: httpx.AsyncClient) -> None:
        with suppress(httpx.HTTPError, ValueError):  # one failed reading does not end the workload
            response = await client.get(self.reader.metrics_path, timeout=5)
            reading = self.reader.read_load(response.raise_for_status().text)
            if not self._readings or self._readings[-1][1] != reading:
                self._readings.append((round(self.clock(), 4), reading))


@dataclass(kw_only=True)
class Burst(Load):
    requests: Sequence[tuple[Call, int]]
    """Each with the length of its answer."""

    async def _send(self, client: httpx.AsyncClient, near_peak: asyncio.Event) -> None:
        await asyncio.gather(*(self._request(client, *each, near_peak) for each in self.requests))

    async def _request(
        self, client: httpx.AsyncClient, call: Call, output_tokens: int, near_peak: asyncio.Event
    ) -> None:
        exchange: dict[str, Any] = {"sent_s": self.clock(), "error": "it did not finish"}
        self._exchanges.append(exchange)
        events = 0
        try:
            async with client.stream(
                "POST", call.path, json=call.body, headers=call.headers
            ) as response:
                if response.is_error:
                    body = (await response.aread()).decode(errors="replace")
                    raise ValueError(f"HTTP {response.status_code}: {body}")
                async for line in response.aiter_lines():
                    if (payload := line.removeprefix("data:").strip()).startswith("{"):
                        self._note_event(call.as_openai_event(json.loads(payload)), exchange)
                        events += 1
                        if events == 1 or events > output_tokens - _LAST_TOKENS:
                            near_peak.set()
            if events < output_tokens and "output_tokens" not in exchange:
                raise ValueError(f"its answer broke off after {events} of {output_tokens} tokens")
        except (httpx.HTTPError, ValueError) as error:
            exchange["error"] = (str(error) or type(error).__name__)[:300]
        else:
            exchange |= {"finished_s": self.clock(), "error": None}

    def _note_event(self, event: dict[str, Any], exchange: dict[str, Any]) -> None:
        if "error" in event:
            raise ValueError(json.dumps(event["error"]))
        if event.get("choices"):
            exchange.setdefault("first_token_s", self.clock())
        if usage := event.get("usage"):
            exchange["prompt_tokens"] = usage.get("prompt_tokens")
            exchange["output_tokens"] = usage.get("completion_tokens")
