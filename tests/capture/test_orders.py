import pytest
from support import ROOT, job, python_path, states


@pytest.mark.slow
def test_any_order_of_calls_from_any_thread():
    result = job("orders/orders_machine", env={"PYTHONPATH": python_path(ROOT / "tests")})  # It imports support.
    assert int(result.stdout) > 10


def test_threads_that_step_at_once():
    result = job("orders/threads_step_at_once")
    assert "published" in states(result)
    assert set(states(result)) <= {"published", "partial", "missed"}
