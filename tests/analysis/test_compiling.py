"""What torch.compile's own records add to an answer."""

import pytest
from built_traces import event, launch, step, write
from support import job

from profiler import analyse


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    job("findings/compiles", cwd=folder)
    return lambda name: analyse(folder / name)


@pytest.mark.slow
def test_a_capture_names_the_guard_and_each_break(compiled):
    findings = {one.id: one for one in compiled("shapes").captures[0].findings}
    again, broken = findings["recompile"], findings["graph_break"]
    assert (again.fix, again.where) == ("dynamic_shapes", "compiles.py:11 in scores")
    assert "tensor 'tokens' size mismatch at index 0. expected" in again.message
    assert broken.where == "compiles.py:14 in scores"
    assert "branch depends on the value of a tensor" in " ".join([broken.message, *broken.evidence])
    assert not any("TORCH_LOGS" in one.advice or "torch.compile(model" in one.advice for one in findings.values())


def test_the_monitor_alone_tells_of_the_fall_back_to_eager(compiled):
    (finding,) = [one for one in compiled("limit").runs[0].findings if one.id == "recompile"]
    assert (finding.fix, finding.where) == ("pass_as_tensor", "compiles.py:19 in scaled")
    assert "recompile limit" in finding.message and "factor == " in finding.message


def test_our_own_step_is_no_graph_break(compiled):
    summary = compiled("steps_inside")
    assert summary.captures[0].ranks[0].compiled.functions and not summary.captures[0].ranks[0].compiled.breaks


def test_generated_kernels_have_the_place_of_their_function():
    numbered = {"Sequence number": 5}
    events = [
        step(1, 1000, 3000),
        event("Torch-Compiled Region: 2/0", 1000, 100),
        event("CompiledFunction", 1001, 90, **numbered),
        event("## Call CompiledFxGraph fabc ##", 1002, 80),
        *launch("triton_poi_0", 1010, "triton_poi_0", 1020, 900),
        event("CompiledFunctionBackward", 2000, 100, **numbered),
        event("## Call CompiledFxGraph fdef ##", 2002, 80),
        *launch("triton_poi_1", 2010, "triton_poi_1", 2020, 1900),
    ]
    noted = {"compiled": {"functions": [{"frame": 2, "where": "net.py:7 in forward"}]}}
    rank = analyse(write("t.json", events, stepProfiler=noted)).captures[0].ranks[0]
    assert [one.source for one in rank.kernels] == [
        f"net.py:7 in forward (compiled {way})" for way in ("backward", "forward")
    ]
    assert rank.places["compute"][0].where == rank.kernels[0].source
