from support import ROOT, job, python, states


def test_any_order_of_calls_from_any_thread():
    assert int(python(ROOT / "tests" / "orders_machine.py").stdout) > 10


def test_threads_that_step_at_once():
    result = job("""
        prof = make(5, 10, every=50).start()
        threads = [threading.Thread(target=loop, args=(prof, 100)) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        prof.stop(), show(prof)
    """)
    assert "published" in states(result)
    assert set(states(result)) <= {"published", "partial", "missed"}
