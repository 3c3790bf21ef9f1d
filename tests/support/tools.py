"""The outside programs that some tests drive. `scripts/install_test_tools.sh` installs them."""

import os
import shutil

import pytest

from tests.support.cli import ROOT


def tool(name):
    """Its path. Where it is absent the test is skipped, but in CI it fails."""
    places = [os.environ.get("PATH", os.defpath), "/usr/sbin", str(ROOT / ".tools" / "bin")]
    return shutil.which(name, path=os.pathsep.join(places)) or lacking(f"{name} is not installed")


def lacking(reason):
    (pytest.fail if os.environ.get("KVSCOPE_TEST_REQUIRE_TOOLS") else pytest.skip)(reason)
