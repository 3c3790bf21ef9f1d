"""Prints the dependencies that the GPU check needs, one on each line."""

import re
import tomllib
from pathlib import Path

# These serve only frames, exports, HTML and installs, and are most of the size.
UNUSED = {"jinja2", "numpy", "pandas", "plotly", "pyarrow", "pypi-simple", "uv"}

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
pytest = [each for each in project["optional-dependencies"]["test"] if each.startswith("pytest")]
for requirement in (*project["dependencies"], *pytest):
    if re.split(r"[^\w.-]", requirement)[0] not in UNUSED:
        print(requirement)
