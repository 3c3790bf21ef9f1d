import pytest

from profiler.capture.package_index import Sources, download, find_release
from profiler.core.errors import InputError, MachineError
from tests.capture.install.stand_ins import Index

NAME = "vllm-0.35.0.tar.gz"


def fetch(sources, target):
    download(find_release("vllm", "0.35.0", sources)[0], target, sources)
    return target.read_bytes()


def with_login(url, login):
    return url.replace("//", f"//{login}@")


def test_an_index_with_a_password(index, tmp_path):
    index.add(NAME, b"source")
    index.login = "me:secret"

    assert fetch(Sources(with_login(index.url, "me:secret")), tmp_path / "got") == b"source"


def test_a_password_goes_to_no_other_server(index, tmp_path):
    with Index() as storage:
        for server in (index, storage):
            server.add(NAME, b"source")
        index.root = storage.root
        fetch(Sources(with_login(index.url, "me:secret")), tmp_path / "got")

    assert storage.requests == [(f"/files/{NAME}", None)]


def test_a_wrong_password_is_not_shown(index):
    index.login = "me:secret"

    with pytest.raises(MachineError, match="HTTP 401") as caught:
        find_release("vllm", "0.35.0", Sources(with_login(index.url, "me:mistyped")))
    assert "mistyped" not in str(caught.value)


def test_an_extra_index_that_refuses_does_not_matter(index):
    index.add(NAME)
    with Index() as locked:
        locked.login = "me:secret"
        files = find_release("vllm", "0.35.0", Sources(index.url, extra_indexes=(locked.url,)))

    assert [file.name for file in files] == [NAME]


def test_a_folder_of_files_with_no_index(tmp_path):
    (tmp_path / NAME).write_bytes(b"source")

    assert fetch(Sources(find_links=(str(tmp_path),), no_index=True), tmp_path / "got") == b"source"


def test_an_index_on_disk(tmp_path):
    (tmp_path / NAME).write_bytes(b"source")
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "index.html").write_text(f'<a href="../{NAME}">{NAME}</a>')

    assert fetch(Sources(tmp_path.as_uri()), tmp_path / "got") == b"source"


def test_a_damaged_download_is_not_kept(index, tmp_path):
    index.add(NAME, b"source", sha256="0" * 64)

    with pytest.raises(MachineError, match="checksum"):
        fetch(Sources(index.url), tmp_path / "got")
    assert list(tmp_path.iterdir()) == []


def test_a_release_that_does_not_exist_names_its_neighbours(index):
    for version in ("0.9.0", "0.10.0", "0.10.2", "0.11.0"):
        index.add(f"vllm-{version}.tar.gz")

    with pytest.raises(InputError, match=r"nearest are 0\.10\.0, 0\.10\.2, 0\.11\.0"):
        find_release("vllm", "0.10.7", Sources(index.url))


def test_a_certificate_file_that_is_missing(index, tmp_path):
    with pytest.raises(MachineError, match="Cannot load the certificates"):
        find_release("vllm", "0.35.0", Sources(index.url, cert=str(tmp_path / "ca.pem")))
