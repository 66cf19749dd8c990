"""Reading traces on several processes, and telling the user's code from libraries."""

import shutil
import threading

import psutil
import pytest
from support import ROOT, wait_for

from profiler import analyse
from profiler.common.stacks import is_user_code

TRACE = next((ROOT / "tests" / "stored").rglob("*.pt.trace.json.gz"))


def test_a_reading_process_that_is_killed_loses_no_trace(tmp_path):
    for number in range(4):
        shutil.copy(TRACE, tmp_path / f"w{number}.pt.trace.json.gz")
    killed = []

    def kill_one():
        def readers():
            return [child for child in psutil.Process().children() if "--process-name" in child.cmdline()]

        killed.append(wait_for(readers)[0])
        killed[0].kill()

    killer = threading.Thread(target=kill_one)
    killer.start()
    captures = analyse(tmp_path, processes=2).captures
    killer.join()
    assert killed and [(len(capture.ranks), capture.unreadable) for capture in captures] == [(1, [])] * 4


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/home/me/torch/train.py", True),
        ("/home/me/code/data.py", True),
        ("train.py", True),
        ("torch/nn/modules/module.py", False),
        ("threading.py", False),
        ("/usr/lib/python3.11/threading.py", False),
        ("/venv/lib/python3.11/site-packages/transformers/trainer.py", False),
        ("<frozen runpy>", False),
        ("/tmp/torchinductor_me/ab/cabc.py", False),
        ("/tmp/torch_geometric.nn.conv.gcn_conv_GCNConv_propagate_uedk8pon.py", False),
        ("/tmp/__main___MyConv_edge_updater_0_x3k9qa.py", False),
        ("/tmp/torch_geometric.nn.sequential_Sequential_0a1b2c_uedk8pon.py", False),
        ("/tmp/label_propagate_networks.py", True),
        (analyse.__code__.co_filename, False),
    ],
)
def test_what_counts_as_the_users_code(path, expected):
    assert is_user_code(path) == expected
