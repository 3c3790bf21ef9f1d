"""The example scenarios that come with kvscope."""

from pathlib import Path


def examples() -> dict[str, str]:
    """The text of each shipped scenario, by its name without `.yaml`."""
    package = Path(__file__).parent
    in_wheel, in_checkout = package / "examples", package.parents[1] / "scenarios"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.yaml"))}
