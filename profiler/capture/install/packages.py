"""Creates an environment and installs packages into it, with uv."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from uv import find_uv_bin

from profiler.capture.install.index_settings import IndexSettings
from profiler.capture.install.workshop import Workshop

# A release's last dependencies are sometimes published hours after it.
_GRACE = timedelta(days=1)


@dataclass(frozen=True)
class Packages:
    workshop: Workshop
    settings: IndexSettings

    def create_environment(self) -> None:
        environment = self.workshop.environment
        options = ["--relocatable", "--no-project", "--python", environment.base_python]
        if not self._uv("venv", *options, environment.venv):
            raise self.workshop.failure(
                f"Cannot make a Python {environment.python_version} environment "
                f"for {environment.title}",
                f"Install Python {environment.python_version} and put it on PATH.",
            )

    def try_install(self, *arguments: str | Path) -> bool:
        offline = ["--no-index"] if self.settings.merged.no_index else []
        python = self.workshop.environment.python
        return self._uv("pip", "install", "--python", python, *offline, *arguments)

    def install(self, *arguments: str | Path) -> None:
        if not self.try_install(*arguments):
            raise self.workshop.failure(
                f"uv could not install the packages of {self.workshop.environment.title}",
                "Check the network, the free disk space and pip's or uv's index settings, "
                "then try again.",
            )

    def install_as_of(self, released: datetime | None, *arguments: str | Path) -> None:
        """Resolve as on the day of the release.

        vLLM leaves most upper bounds open, and an old release breaks on a new transformers.
        """
        if released is None:
            self.workshop.announce("The index gives no release date; taking the newest packages")
            self.install(*arguments)
            return
        dated = ("--exclude-newer", f"{released + _GRACE:%Y-%m-%dT%H:%M:%SZ}", *arguments)
        # Only a failure to resolve gives the date up. A failed download must not change what
        # ends up in the environment.
        if self.try_install("--dry-run", *dated) or not self.try_install("--dry-run", *arguments):
            self.install(*dated)
        else:
            self.workshop.announce("The index lacks the packages of that day; taking the newest")
            self.install(*arguments)

    def _uv(self, *arguments: str | Path) -> bool:
        command = [find_uv_bin(), "--color", "never", *arguments]
        return self.workshop.succeeds(command, self.settings.variables_for_uv)
