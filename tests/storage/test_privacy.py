"""Credentials in a URL reach only its server, and traces are staged where no other user can get at them."""

import base64
import gzip
import http.server
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch
from built_traces import write_job
from support import cli

from profiler import Profiler, analyse
from profiler.capture.collectors.compile import guard_without_values, reason_without_values
from profiler.common.urls import set_credentials_aside, with_credentials
from profiler.storage.layout import claim_default_staging, default_stagings

SECRET = "DUMMYSECRET"


class Guarded(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        password = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        file = Path(self.path.partition("?")[0].lstrip("/"))
        is_served = SECRET in self.path + password and file.is_file()
        self.body = file.read_bytes() if is_served else b""
        if span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.body = self.body[int(span[1]) : int(span[2]) + 1]
        self.send_response((206 if span else 200) if is_served else 403)
        self.send_header("Content-Length", str(len(self.body)))
        self.send_header("Content-Type", "application/octet-stream")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("form", ["http://{}/{}?Expires=1&Signature={}", "http://me:{2}@{0}/{1}"])
@pytest.mark.parametrize("name", ["t.json", "job.zip"])
def test_a_urls_secret_opens_it_and_is_nowhere_else(host, form, name):
    write_job("job")
    shutil.copy(min(Path("job").iterdir()), "t.json"), shutil.make_archive("job", "zip", "job")
    url = form.format(host, name, SECRET)
    exports = ["--export-type=text", "--export-type=db", "--output=out", "--max-process-number=2"]
    results = [
        cli("analyse", url, "--json", *exports),
        cli("report", url, "-o", "out/report.html"),
        cli("merge", url, "-o", "out/merged.json"),
        cli("diff", url, url, "--json"),
        cli("analyse", form.format(host, f"absent-{name}", SECRET), status=2),
    ]
    texts = [one.stdout + one.stderr for one in results] + [one.read_text("latin-1") for one in Path("out").iterdir()]
    packed = re.findall(r'id="(?:summary|timeline/0/0)">([^<]+)', Path("out/report.html").read_text())
    texts += [gzip.decompress(base64.b64decode(blob)).decode() for blob in packed] + [repr(analyse(url))]
    assert (len(packed), [text for text in texts if SECRET in text]) == (2, [])
    assert "aten::mm" in Path("out/operator_details.csv").read_text()


@pytest.mark.parametrize(
    ("url", "plain"),
    [
        ("s3://key:a/b+c@bucket/x", "s3://bucket/x"),
        ("https://token@host/x", "https://host/x"),
        ("https://me:p@ss@host/x?token", "https://host/x"),
        ("simplecache::s3://key:secret@bucket/y", "simplecache::s3://bucket/y"),
        ("abfs://container@account/x", "abfs://container@account/x"),
        ("s3://bucket/why?/me@home", "s3://bucket/why?/me@home"),
    ],
)
def test_what_counts_as_credentials(monkeypatch, url, plain):
    monkeypatch.setattr("profiler.common.urls._set_aside", {})
    assert (set_credentials_aside(url), with_credentials(plain)) == (plain, url)


@pytest.mark.parametrize("trap", ["open to all", "a link", "another user's"])
def test_a_staging_folder_that_is_not_ours_alone_is_not_used(trap, caplog):
    save_path = os.path.abspath("out")
    usual = claim_default_staging(save_path)
    if trap == "open to all":
        usual.chmod(0o777)
    elif trap == "a link":
        usual.rmdir(), os.mkdir("theirs", 0o700), usual.symlink_to(os.path.abspath("theirs"))
    elif os.geteuid() == 0:
        os.chown(usual, 65534, 65534)
    else:
        pytest.skip("only root can give a folder away")
    with Profiler({"static_param": {"save_path": "out", "start_step": 0, "end_step": 1}}) as prof:
        torch.ones(2).neg()
        prof.step()
    assert (prof.captures[0].state, os.listdir(usual), "not this user's alone" in caplog.text) == (
        "published",
        [],
        True,
    )
    assert default_stagings(save_path) == [Path(f"{usual}-2")]


def test_a_wrong_call_does_not_repeat_a_password():
    assert "hunter2" not in cli("analyse", "one", "http://me:hunter2@127.0.0.1:1/two.json", status=2).stderr


@pytest.mark.parametrize(
    ("guard", "stored"),
    [
        ("0/1: note == 'a # private sample'  # return x  # train.py:3 in f", "note == <text>"),
        ("""0/1: L['note'] == "it's private" """, "note == <text>"),
        ("0/1: note == 'private, and cut sho", "note == <text>"),
        ("0/1: KeyError on counts['private']", "KeyError on counts[<text>]"),
        ("0/1: words == ['private', 'words']", "words == <value>"),
        ("0/1: sample == Sample(private)", "sample == <value>"),
        ("0/1: customer == 123456789", "customer == <number>"),
        ("0/1: rate == 0.000951229", "rate == 0.000951"),
        ("0/3: len(batch) == 3  # for item in batch", "len(batch) == 3"),
        ("0/1: 2 <= x.size()[0] <= 200000", "2 <= x.size()[0] <= 200000"),
        (
            "0/1: tensor 'x['private']' size mismatch at index 0. expected 250000, actual 5",
            "tensor 'x[<text>]' size mismatch at index 0. expected 250000, actual 5",
        ),
    ],
)
def test_a_guard_keeps_shapes_and_small_numbers_and_no_text(guard, stored):
    assert guard_without_values(guard).strip() == stored


def test_a_graph_break_keeps_types_and_no_text():
    reason = "Dynamo can't call `f` with ['str'] on ConstantVariable(str: 'private')"
    assert reason_without_values(reason) == reason.replace("'private'", "<text>")


def test_no_file_holds_the_text_that_a_compiled_function_was_given():
    Path("job.py").write_text(
        "import torch\n"
        "optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)], 0.1)\n"
        "loss_of = torch.compile(lambda note: weight.sum() * (note != ''), backend='eager')\n"
        "for step in range(12):\n"
        "    loss_of('private'.upper() + str(step)).backward(), optimizer.step()\n"
    )
    assert "note == <text>" in cli("run", "job.py").stderr
    for path in filter(Path.is_file, Path("profiling").rglob("*")):
        assert b"PRIVATE" not in (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())
