"""The README's examples run as they stand."""

import json
import re
import shlex
import shutil
from pathlib import Path

from support import ROOT, cli, get, python, serving, traces

README = (ROOT / "README.md").read_text()
WHAT_A_USER_HAS = """
import torch
model, batch = torch.nn.Linear(8, 8), torch.ones(4, 8)
optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(torch.ones(20, 8))
def train(batch):
    model(batch).sum().backward()
    optimizer.step()
"""


def command(beginning):
    """The README's own words for it."""
    return shlex.split(re.search(rf"(?:`|\$ )profiler ({beginning}[^`#\n]*)", README)[1])


def test_the_python_examples_and_the_commands_on_their_output():
    shutil.copytree(ROOT / "configs", "configs")
    examples = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    assert "aten::addmm" in python("-c", "\n".join([WHAT_A_USER_HAS, *examples])).stdout
    assert len(traces("profiling")) == 1
    Path("train.py").write_text(f"{WHAT_A_USER_HAS}\nfor batch in loader: train(batch)")
    assert "A step takes" in cli(*command("run ")).stderr
    assert len(json.loads(cli(*command("analyse "), "--json").stdout)["captures"]) == 2
    with serving() as start:
        address = start(["-m", "profiler", *command("view "), "--port", 0], stdout=-1).stdout.readline()
        assert len(json.loads(get(f"{address.partition('#')[0]}data/plugin/step_profiler/listing"))["folders"]) == 2
