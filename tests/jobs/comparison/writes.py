"""Changes the files of its folder in each way that jobs do, again and again, while it trains."""

import os
import shutil
import sqlite3
import time
from pathlib import Path

import numpy
import tokenizers
import torch
from safetensors.torch import save_file

model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
assert os.environ.get("WANDB_MODE") == os.environ["EXPECTED_MODE"]
shutil.rmtree("old_checkpoints", ignore_errors=True)
if os.path.isdir("run"):
    shutil.rmtree("run.bak", ignore_errors=True), os.rename("run", "run.bak")
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
os.system("echo lost > changed-unseen-and-then-moved")
shutil.copy("changed-unseen-and-then-moved", "copy"), os.replace("copy", "changed-unseen-and-then-moved")
with sqlite3.connect("runs.db") as database:
    database.execute("insert into runs values (2)")
for step in range(10**6):
    model(torch.ones(2)).sum().backward(), optimizer.step(), time.sleep(0.005)
    if step % 10 == 0:
        torch.save(model.state_dict(), "last.pt")
        torch.save(model.state_dict(), "best-through-a-link.pt")
        torch.jit.script(model).save("scripted.pt")
        save_file(model.state_dict(), "model.safetensors")
        tokenizer.save("../tokenizer.json"), tokenizer.model.save("..")
        numpy.save("../outside.npy", numpy.ones(3))
        with open("train.log", "a") as log:
            log.write("a step\n")
        Path(temporary := f"state.{os.getpid()}").write_text("step 30"), os.replace(temporary, "state.json")
        os.makedirs("logs/new", exist_ok=True), Path("logs/new/events").touch()
        Path(f"pid{os.getpid()}").touch()
