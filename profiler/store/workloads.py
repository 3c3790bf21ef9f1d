"""Where a run's folder keeps its later starts, and what its workloads' commands write."""

from profiler.store.results import RunFolder

_RESTARTS = "restarts"
_COMMANDS = "workloads"
INNER_FOLDERS = (_RESTARTS, _COMMANDS)
"""What is in these belongs to the run around them, even if it looks like a run."""
COMMAND_LOG = "output.log"


def start_folder(run: RunFolder, number: int) -> RunFolder:
    """The first start, number 0, has the run's own folder."""
    return RunFolder(run.path / _RESTARTS / str(number)) if number else run


def command_folder(position: int) -> str:
    """Relative to the run's folder. `position` counts from 0, and the folders from 1."""
    return f"{_COMMANDS}/{position + 1}"
