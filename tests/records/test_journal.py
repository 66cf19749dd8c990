import os
import threading
from pathlib import Path

import pytest
from fake_job import describe_job
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli

from profiler.records.journal import MAX_ENTRIES, STEP_BEGINS, JournalReader, JournalWriter
from profiler.records.journal_notes import Namesakes


@pytest.fixture
def journal():
    return JournalWriter(Path("job.journal"), describe_job())


def write_steps(journal, steps):
    for step in steps:
        journal.write(STEP_BEGINS, 0, step, 1, step, 0)


def test_each_entry_is_read_once_and_a_late_reader_gets_the_latest(journal):
    reader, size, written = JournalReader(journal), journal.path.stat().st_size, 0
    for count in (0, 1, 511, 512, 513, 5000, MAX_ENTRIES - 1, MAX_ENTRIES):
        write_steps(journal, steps := range(written, written := written + count))
        assert reader.entries()["step"].tolist() == list(steps)
    write_steps(journal, range(3 * MAX_ENTRIES))
    assert reader.entries()["step"].tolist()[-MAX_ENTRIES // 2 :] == list(range(5 * MAX_ENTRIES // 2, 3 * MAX_ENTRIES))
    assert (len(reader.entries()), journal.path.stat().st_size) == (0, size)


def test_an_entry_that_is_never_finished_holds_the_rest_up_only_once(journal):
    reader = JournalReader(journal)
    write_steps(journal, [1])
    with pytest.raises(Exception, match="integer"):
        write_steps(journal, ["interrupted"])
    write_steps(journal, [3])
    assert [reader.entries()["step"].tolist() for _ in range(3)] == [[1], [3], []]


def test_threads_lose_neither_entries_nor_notes(journal):
    def work(name):
        for number in range(3000):
            write_steps(journal, [number]), journal.add_note(Namesakes([name, str(number)]))

    threads, reader = [threading.Thread(target=work, args=(name,)) for name in "abc"], JournalReader(journal)
    for action in ("start", "join"):
        [getattr(thread, action)() for thread in threads]
    assert sorted(reader.entries()["step"].tolist()) == sorted([*range(3000)] * 3)
    assert len({tuple(note.files) for note in reader.notes()}) == 9000


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 900_000), st.booleans()), max_size=20))
def test_notes_come_whole_and_in_order_however_the_ring_wraps(writes):
    journal = JournalWriter(Path(f"{os.urandom(4).hex()}.journal"), describe_job())
    reader, unread = JournalReader(journal), []
    for number, (size, is_read) in enumerate([*writes, (1, True)]):
        journal.add_note(note := Namesakes([str(number), "x" * size]))
        unread.append(note)
        if is_read:
            notes = reader.notes()
            assert notes == unread[-len(notes) :]
            assert len(notes) >= min(len(unread), 2)
            unread = []
    journal.remove()


def test_names_are_bounded(journal):
    numbers = {journal.number_of(f"span/{number}" + "训" * 500) for number in range(5000)}
    assert len(numbers) < 128
    assert JournalReader(journal).name(journal.number_of("checkpoint")) == "checkpoint"
    assert journal.description().run == "run"


@pytest.mark.parametrize("damage", [b"", b"\xff" * 4096, b"\x01" + bytes(4095)])
def test_recover_names_a_damaged_journal(journal, damage):
    journal.close()
    with journal.path.open("rb+") as file:
        file.write(damage) or file.truncate(100)
    assert "job.journal" in cli("recover", ".", status=1).stderr
