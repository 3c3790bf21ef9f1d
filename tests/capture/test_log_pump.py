import io
import os

from profiler.capture import server
from profiler.capture.server import LogPump
from profiler.core.figures import Phase
from profiler.core.redaction import Redactor
from profiler.engines.vllm.log import VllmLogParser
from tests.support.nvml.waiting import wait_until


def pump(output, path, on_phase=lambda phase: None):
    return LogPump(output, path, VllmLogParser(), Redactor({"MY_TOKEN": "open-sesame"}), on_phase)


def test_bad_bytes_and_a_last_line_with_no_end_are_kept(tmp_path):
    pump(io.BytesIO(b"a\xff\r\nopen-sesame\rlast"), tmp_path / "log").finish()
    assert (tmp_path / "log").read_text() == "a\ufffd\n<redacted>\nlast\n"


def test_a_progress_bar_marks_its_phase_before_any_line_break(tmp_path):
    reading, writing = os.pipe()
    phases = []
    running = pump(os.fdopen(reading, "rb", buffering=0), tmp_path / "log", phases.append)
    os.write(writing, b"Available KV cache memory: 1 GiB\n\rCapturing CUDA graphs: 0/3 [0, ?it/s]")
    assert wait_until(lambda: Phase.GRAPH_CAPTURE in phases)
    os.close(writing)
    running.finish()


def test_a_flood_is_cut_but_figures_still_get_through(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "LOG_LIMIT_BYTES", 100)
    flooded = pump(io.BytesIO(b"noise\n" * 1000 + b"KV cache size: 16 tokens\n"), tmp_path / "log")
    flooded.finish()
    lines = (tmp_path / "log").read_text().splitlines()
    assert (len(lines), lines[-1]) == (18, "KV cache size: 16 tokens")
    assert "only lines about memory" in flooded.truncation


def test_a_full_disk_is_reported_and_the_pipe_still_drained(tmp_path):
    (tmp_path / "log").symlink_to("/dev/full")
    phases = []
    failing = pump(io.BytesIO(b"a\nStarting to load model\n"), tmp_path / "log", phases.append)
    failing.finish()
    assert (failing.write_error.strerror, phases) == ("No space left on device", [Phase.LOAD])
