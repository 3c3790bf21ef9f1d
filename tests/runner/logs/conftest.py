import pytest

from profiler import api
from tests.support.logs import text_of


@pytest.fixture
def read(tmp_path):
    """Import lines or bytes, and return the records."""

    def call(content, **options):
        path = tmp_path / "server.log"
        path.write_bytes(content if isinstance(content, bytes) else text_of(content).encode())
        return api.import_logs(path, **options)

    return call
