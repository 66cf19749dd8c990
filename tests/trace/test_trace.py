import gzip
import io
import json
from pathlib import Path

import msgspec
import pytest
from built_traces import event, step, write
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, load, strict_json

from profiler import ProfilerError, analyse
from profiler.records.manifest import Manifest
from profiler.report import html
from profiler.storage.layout import RankFiles
from profiler.trace.formats import read_trace
from profiler.trace.formats.chrome import stream as stream_module
from profiler.trace.formats.chrome.stream import EventStream
from profiler.worker.publish import publish_trace

EVENTS = [
    step(1, 1000, 900),
    *(event(f"aten::op{n % 3}", 1000 + 10 * n, 5.001, **{"Input Dims": [[n]]}) for n in range(60)),
]
DOCUMENT = {"distributedInfo": {"rank": 3}, "traceEvents": EVENTS, "deviceProperties": [{"name": "a"}, {"name": "b"}]}
TEXT = json.dumps(DOCUMENT, indent=2).encode()


def decoded(data):
    stream = EventStream(io.BytesIO(data))
    return [item for batch in stream.batches(msgspec.json.decode) for item in batch], stream


def published(data):
    files = RankFiles(Path("capture"), 0)
    files.meta.mkdir(parents=True, exist_ok=True)
    files.raw.write_bytes(data)
    manifest = Manifest(
        capture="c", run="r", rank=0, world_size=1, selected_ranks="0", host="h", source="test", steps=[1], options={}
    )
    publish_trace(files.raw, files, manifest)
    return load(files.trace), manifest


def in_torch_layout(name=b"x", arguments=b"", times=b'"ts": 5, "dur": 1'):
    entry = b'{\n "ph": "X", "cat": "cpu_op", "name": "%s", "pid": 1, "tid": 1,\n %s,\n "args": {%s}\n }'
    good = entry % (b"good", b'"ts": 9, "dur": 1', b"")
    return (
        b'{"traceEvents": [\n' + b",\n".join([good, entry % (name, times, arguments), good]) + b'\n], "traceName": "t"}'
    )


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        json.dumps(DOCUMENT, separators=(",", ":")).encode(),
        json.dumps(DOCUMENT, indent="\t", sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.decode().encode("utf-16"),
        gzip.compress(TEXT),
        gzip.compress(TEXT[:999]) + gzip.compress(TEXT[999:]),
    ],
    ids=range(6),
)
def test_every_spelling_reads_alike(data):
    events, stream = decoded(data)
    assert events == EVENTS
    assert stream.metadata == {key: value for key, value in DOCUMENT.items() if key != "traceEvents"}
    assert stream.damage.describe(0) == []


def test_a_bare_list_of_events():
    assert decoded(json.dumps(EVENTS).encode())[0] == EVENTS


TRICKY = st.lists(
    st.sampled_from(['"', "\\", '},{"ph":', "]", "}", ",", ":", " ", "a", "é", "\n", '"traceEvents":[']), max_size=5
).map("".join)
VALUES = st.recursive(
    TRICKY | st.integers(-9, 9) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300)
@given(
    st.lists(st.fixed_dictionaries({"name": TRICKY, "args": VALUES}), max_size=6),
    st.sampled_from([None, 1]),
    st.integers(16, 200),
)
def test_valid_json_is_never_changed_wherever_the_blocks_end(events, indent, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("profiler.trace.formats.chrome.source.BLOCK_BYTES", block)
        patch.setattr(stream_module, "BLOCK_BYTES", block)
        patch.setattr(stream_module, "_MIN_BUFFERED_BYTES", block // 2)
        found, stream = decoded(
            json.dumps({"traceEvents": events, "after": 1}, indent=indent, ensure_ascii=False).encode()
        )
    assert (found, stream.metadata, stream.damage.describe(0)) == (events, {"after": 1}, [])


@given(st.text(alphabet='"{}[]:, a', max_size=12))
def test_names_with_bare_quotes_come_out_intact(name):
    trace, _ = published(in_torch_layout(name.encode()))
    assert [item["name"] for item in trace["traceEvents"]][::2] == ["good", "good"]
    assert trace["traceEvents"][1]["name"] == name


def test_the_events_after_a_repaired_one_are_read_in_bulk_again():
    stream = EventStream(io.BytesIO(TEXT.replace(b"aten::op0", b'say "so"', 1)))
    sizes = [len(batch) for batch in stream.batches(msgspec.json.decode)]
    assert sum(sizes) == len(EVENTS)
    assert max(sizes) > len(EVENTS) - 5


@pytest.mark.parametrize(
    ("data", "repair", "kept"),
    [
        (in_torch_layout(b'Za"b'), "quotes", 3),
        (in_torch_layout(b"a\xff\xfeb"), "invalid_utf8", 3),
        (in_torch_layout(b"C:\\dir\x01"), "escapes", 3),
        (in_torch_layout(arguments=b'"k": inf, "l": [-nan]'), "non_finite_numbers", 3),
        (in_torch_layout(arguments=b'"Concrete Inputs": ["a"b", ""]'), "quotes", 3),
        (in_torch_layout(times=b'"ts": 0.000, "dur": 0.000'), "zero_time_events", 2),
        (in_torch_layout(arguments=b'"k": ' + b"[" * 5000 + b"]" * 5000), "dropped_events", 2),
        (in_torch_layout(arguments=b"\0\0\0"), "dropped_events", 2),
        (in_torch_layout()[:-60], "cut_short", 2),
    ],
    ids=range(9),
)
def test_repairs_are_counted(data, repair, kept):
    trace, manifest = published(data)
    assert len(trace["traceEvents"]) == kept
    assert list(manifest.repairs) == [repair]


@pytest.mark.parametrize("whole", ["7889237999999", "1700000000000000"])
def test_nanoseconds_are_kept(whole):
    events = ",".join(
        f'{{"ph":"X","cat":"cpu_op","name":"a","ts":{whole}.{n:03d},"dur":0.{n:03d}}}' for n in range(1000)
    )
    Path("t.json").write_text(f'{{"traceEvents":[{events}]}}')
    table = read_trace("t.json")
    assert table.start.tolist() == table.duration.tolist() == list(range(1000))


@pytest.mark.parametrize("damage", ["cut", "cut gzip", "bad gzip", "hole"])
def test_a_damaged_trace_gives_what_can_be_read_and_says_how_much(damage):
    data = json.dumps({"traceEvents": [event("aten::mm", 1 + n * 7919, n % 977 + 1) for n in range(5000)]}).encode()
    packed = gzip.compress(data)
    variants = {
        "cut": data[: len(data) // 2],
        "cut gzip": packed[: len(packed) // 2],
        "bad gzip": packed[:-8] + b"\0" * 8,
        "hole": data[:9000] + b"\0" * 5000 + data[14000:],
    }
    Path("t.json").write_bytes(variants[damage])
    (capture,) = analyse("t.json").captures
    assert capture.ranks[0].operators[0].count > 2000
    assert any("MB" in warning or "% of its bytes" in warning for warning in capture.warnings)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"traceEvents": []}', "no timed events"),
        (b'{"a": [1]}', "not a PyTorch trace"),
        (b"[" * 99999, "not a PyTorch trace"),
        (None, "No traces"),
    ],
    ids=range(5),
)
def test_what_is_no_trace_gets_a_clear_message(content, message):
    Path("t.json").mkdir() if content is None else Path("t.json").write_bytes(content)
    assert message in cli("analyse", "t.json", status=2).stderr


def test_a_compression_bomb_is_refused():
    Path("t.json.gz").write_bytes(gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * 2**24) * 64)
    with pytest.raises(ProfilerError, match="expands past the limit"):
        analyse("t.json.gz")


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(TEXT)),
            st.integers(0, 40),
            st.sampled_from(
                [
                    b"",
                    b'"',
                    b"\\",
                    b"}",
                    b"]",
                    b"{",
                    b"[",
                    b",",
                    b"\xff",
                    b"\0",
                    b"9" * 30,
                    b"-",
                    b"e999",
                    b"null",
                    b"\\ud800",
                ]
            ),
        ),
        max_size=6,
    )
)
def test_fuzzed_bytes_are_read_or_refused_and_published_as_json(edits):
    data = TEXT
    for position, length, insertion in edits:
        data = data[:position] + insertion + data[position + length :]
    Path("t.json").write_bytes(data)
    try:
        summary = analyse("t.json")
    except ProfilerError:
        assert any(position < 120 for position, _, _ in edits)
        return
    assert sum(operator.count for operator in summary.captures[0].ranks[0].operators) >= 60 - 4 * len(edits)
    assert isinstance(published(data)[0]["traceEvents"], list)


ODD = st.sampled_from(
    [None, True, -1, 0, 1, 2.5, 1e300, 2**70, "", "7", "x", [], [[]], [[2, 3], [3, "a"]], [[10**30]] * 3, {}]
)
FIELDS = [
    "ts",
    "dur",
    "pid",
    "tid",
    "name",
    "cat",
    "args",
    "Input Dims",
    "Input type",
    "Concrete Inputs",
    "correlation",
    "Bytes",
    "Total Allocated",
    "In msg nelems",
]
NAMES = [
    "aten::mm",
    "aten::convolution",
    "gloo:all_reduce",
    "ncclKernel_AllReduce",
    "[memory]",
    "ProfilerStep#1",
    "nn.Module: A",
    "a.py(1): f",
    "cudaStreamSynchronize",
]
CATEGORIES = ["cpu_op", "user_annotation", "kernel", "cuda_runtime", "gpu_memcpy", "python_function"]


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(NAMES),
            st.sampled_from(CATEGORIES),
            st.integers(0, 9),
            st.integers(0, 9),
            st.dictionaries(st.sampled_from(FIELDS), ODD, max_size=2),
        ),
        max_size=8,
    )
)
def test_fuzzed_values_are_analysed_or_refused(rows):
    events = [
        event(name, ts, dur, cat, **odd_args(odd)) | {key: odd[key] for key in odd if key in FIELDS[:7]}
        for name, cat, ts, dur, odd in rows
    ]
    for rank in (0, 1):
        write(f"job/rank{rank}.json", events[rank:], rank)
    try:
        summary = analyse("job")
    except ProfilerError as refusal:
        assert "no timed events" in str(refusal)
        return
    for rank in strict_json(msgspec.json.encode(summary))["captures"][0]["ranks"]:
        assert sum(rank["breakdown"].values()) == pytest.approx(rank["step_us"])
    assert html.render(summary).startswith("<!DOCTYPE html>")


def odd_args(odd):
    return {key: value for key, value in odd.items() if key in FIELDS[7:]}
