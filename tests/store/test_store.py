import pytest

from profiler.core.errors import InputError, MachineError
from profiler.core.files import write_atomically
from profiler.store import ResultsFolder, read_record, read_records
from tests.support.records import make_record, store


@pytest.fixture
def results(tmp_path):
    folder = ResultsFolder(tmp_path / "out")
    folder.create()
    return folder


def test_a_draft_is_not_a_result_until_it_is_published(results):
    with results.claim("abc") as draft:
        draft.empty()
        draft.record.write_text(make_record().model_dump_json())
        with pytest.raises(InputError, match="no finished run"):
            read_records([results.path])
        results.publish(draft)
    assert read_records([results.path]) == ([make_record()], [])


def test_a_run_that_was_finished_but_not_moved_is_recovered(results):
    with results.claim("abc") as draft:
        draft.empty()
        draft.record.write_text(make_record().model_dump_json())
    with results.claim("abc"):
        assert read_record(results.finished("abc").record) == make_record()


def test_a_run_has_one_claimant_at_a_time(results):
    with results.claim("abc") as first, results.claim("abc") as second:
        assert (first is not None, second) == (True, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"schema_version": 1, "id"', "not valid JSON"),
        ("[]", "no schema_version"),
        ('{"schema_version": 1}', "id: Field required"),
        (
            make_record().model_dump_json().replace('currency":null', 'currency":NaN'),
            "not a possible figure",
        ),
        ('{"schema_version": 99}', "Upgrade kvscope"),
    ],
)
def test_a_damaged_record_is_named_and_the_others_are_read(tmp_path, content, message):
    store(tmp_path, make_record(id="good"), make_record(id="bad"))
    (tmp_path / "bad" / "record.json").write_text(content)
    records, (problem,) = read_records([tmp_path])
    assert [record.id for record in records] == ["good"]
    assert str(tmp_path / "bad") in problem
    assert message in problem


def test_a_folder_given_twice_counts_once(tmp_path):
    store(tmp_path / "sweep", make_record())
    assert len(read_records([tmp_path, tmp_path / "sweep"])[0]) == 1


def test_a_failed_write_leaves_no_draft(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(MachineError, match="Cannot write"):
        write_atomically(tmp_path / "taken", "new")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_links_to_results_are_followed_once(tmp_path):
    store(tmp_path / "sweep", make_record())
    (tmp_path / "all").mkdir()
    (tmp_path / "all" / "sweep").symlink_to(tmp_path / "sweep")
    (tmp_path / "all" / "loop").symlink_to(tmp_path / "all")
    assert len(read_records([tmp_path / "all"])[0]) == 1
