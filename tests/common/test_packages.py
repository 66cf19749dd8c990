"""Which installed packages, and which code without a file, are the user's."""

import json
import sys
from pathlib import Path

import msgspec
import pytest
from support import ROOT, cli

from profiler.common import stacks
from profiler.common.stacks import claim_caller, claim_program, is_user_code
from profiler.records.capture_notes import Stacks

LOCAL = {"url": "file:///home/me/project", "dir_info": {}}


@pytest.fixture(autouse=True)
def nothing_claimed(monkeypatch):
    monkeypatch.setattr(stacks, "_claimed", set())
    is_user_code.cache_clear()
    yield
    is_user_code.cache_clear()


def install(name, direct_url=None, installer="pip", has_metadata=True, source=""):
    """Return the path of a module in the new package."""
    folder = Path("env/lib/python3.11/site-packages").absolute()
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").touch()
    (folder / name / "train.py").write_text(source)
    if has_metadata:
        metadata = folder / f"named_otherwise_{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "RECORD").write_text(f"{name}/train.py,sha256=x,1\n../../../bin/{name},,\n")
        (metadata / "INSTALLER").write_text(f"{installer}\n")
        if direct_url:
            (metadata / "direct_url.json").write_text(json.dumps(direct_url))
    return str(folder / name / "train.py")


def test_how_a_package_was_installed_tells():
    expected = {
        install("from_folder", LOCAL): True,
        install("from_wheel", {"url": "file:///tmp/a.whl", "archive_info": {}}, "uv"): True,
        install("from_git", {"url": "https://example.com/a.git", "vcs_info": {"vcs": "git"}}): True,
        install("copied", has_metadata=False): True,
        install("from_index"): False,
        install("from_url", {"url": "https://example.com/a.whl", "archive_info": {}}): False,
        install("from_conda", LOCAL, "conda"): False,
        install("transformers", LOCAL): False,
        install("_finder", has_metadata=False): False,
        str(Path("env/lib/python3.11/site-packages/on_another_host/train.py").absolute()): False,
        "/no\0where/site-packages/damaged/train.py": False,
    }
    assert {path: is_user_code(path) for path in expected} == expected


def test_an_environment_that_was_built_from_files_says_nothing():
    assert not any(map(is_user_code, [install(f"library{number}", LOCAL) for number in range(9)]))


def test_conda_has_packages_that_nothing_owns():
    install("from_index")
    Path("env/conda-meta").mkdir()
    assert not is_user_code(install("bindings", has_metadata=False))


def test_the_program_is_the_users_unless_it_is_a_launcher():
    module, by_script, server, library = map(install, ("by_module", "by_script", "uvicorn", "library"))
    script = Path("env/bin/train")
    script.parent.mkdir()
    script.write_text("import sys\nfrom by_script.cli import main\nif True:\n  sys.argv[0] = ''\n  sys.exit(main())\n")
    assert not is_user_code(module) and not is_user_code(by_script)
    for program in (module, str(script), server):
        claim_program(program)
    assert list(map(is_user_code, (module, by_script, server, library))) == [True, True, False, False]


def test_a_package_that_starts_the_profiler_is_the_users(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    path = install("trainer")
    exec(compile("start()", path, "exec"), {"start": lambda: claim_caller()})
    assert is_user_code(path)


def test_stored_stacks_tell_another_host():
    ours, library = (f"/elsewhere/site-packages/{name}/model.py" for name in ("ours", "library"))
    assert not is_user_code(ours)
    msgspec.convert({"files": [ours, library], "is_user_file": [True, False]}, Stacks)
    assert is_user_code(ours.replace("model", "data")) and not is_user_code(library)


def test_generated_code_is_not_the_users_and_typed_code_is():
    assert not any(map(is_user_code, ["<string>", "<attrs generated init a.B>", "<eval_with_key>.3", "<lambdify-1>"]))
    assert all(map(is_user_code, ["<stdin>", "<ipython-input-3-ab>", "<python-input-0>", "/tmp/ipykernel_1/2.py"]))
    claim_program("-c")
    assert is_user_code("<string>")


@pytest.mark.slow
def test_a_run_of_an_installed_module_has_its_lines():
    source = """import torch
def score():
    return sum(n * n for n in range(300_000))
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(100):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    score()
"""
    path = install("project", source=source)
    environment = {"PYTHONPATH": f"{Path(path).parents[1]}:{ROOT}"}
    cli("run", "--set", "static_param.save_path=out", "-m", "project.train", env=environment)
    answer = json.loads(cli("analyse", "out", "--json").stdout)
    for part in (answer["captures"][0], answer["runs"][0]):
        assert {"file": path, "line": 3, "function": "score"} in [line["location"] for line in part["lines"]]
