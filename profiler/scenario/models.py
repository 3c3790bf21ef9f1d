"""Tells a local model from a Hub id."""

from pathlib import Path

from profiler.scenario.checker import shorten


def beside(base: Path, written: str) -> Path:
    """Where a path in a scenario points. Links stay: a virtual environment's programs are links."""
    try:
        return base / Path(written).expanduser()
    except RuntimeError:  # ~ of an unknown user
        return base / written


def locate_model(written: str, base: Path) -> Path | None:
    """The path of a local model, or None for a Hub id. Raises ValueError for anything else."""
    if not written:
        raise ValueError("is empty. Give a Hub id, a model folder or a config file.")
    path = beside(base, written)
    try:
        if path.is_dir():
            return path.resolve()
        if path.is_file():
            # In the Hub's cache, config.json is a link to a blob far from the weights.
            return path.parent.resolve() / path.name
    except OSError as error:
        raise ValueError(f"cannot read {shorten(written)!r}: {error.strerror}.") from None
    if written.startswith((".", "/", "~")) or written.lower().endswith(".json"):
        raise ValueError(
            f"{shorten(written)!r} does not exist: looked for {path}. "
            "A relative path starts from the scenario's folder."
        )
    if not _is_hub_id(written):
        raise ValueError(
            f"{shorten(written)!r} is neither a path that exists (from {base}) "
            "nor a Hub id such as Qwen/Qwen3-8B."
        )
    return None


def _is_hub_id(text: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return True
