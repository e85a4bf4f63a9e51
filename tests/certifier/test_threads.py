"""Threads, signals and forks. A test that changes process state runs in a subprocess."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import numpy as np
import pytest

from tempreg.certifier import certify, could_change
from tempreg.errors import InputError
from tests.certifier.samples import generate_distances, generate_votes

SAMPLE_VOTES = generate_votes(np.random.default_rng(0), 1001, 24, 41).astype(np.int8)
VOTES = np.tile(SAMPLE_VOTES, (100, 1))
FILTER_OPTIONS = {"distances": generate_distances(np.random.default_rng(0), 24), "threshold": 0.9}

PRELUDE = """
import os, signal, sys, threading
import numpy as np
from tempreg.certifier import certify, trust_set

def count_started_threads(call):
    '''Return the number of new threads that a monitor thread observes during `call`.'''
    # By their ids, because a thread that was joined earlier may be listed a little longer.
    seen = set()
    done = threading.Event()
    def poll_threads():
        while not done.is_set():
            seen.update(os.listdir('/proc/self/task'))
    sys.setswitchinterval(1e-4)
    monitor = threading.Thread(target=poll_threads)
    before = set(os.listdir('/proc/self/task'))
    monitor.start()
    call()
    done.set()
    monitor.join()
    return len(seen - before - {str(monitor.native_id)})

def create_votes(row_count, head_count=24):
    return np.broadcast_to(np.ones(head_count, np.int8), (row_count, head_count))
"""


def run_in_subprocess(script, **environment):
    command = [sys.executable, "-c", PRELUDE + dedent(script)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


@pytest.mark.parametrize("options", [{}, {"coverage": 3}, FILTER_OPTIONS])
def test_results_do_not_depend_on_threads(options, instruction_set):
    expected = np.tile(certify(SAMPLE_VOTES, 41, **options), 100)
    for threads in [1, 2, 1000]:
        assert (np.array(certify(VOTES, 41, threads=threads, **options)) == expected).all()


def test_first_invalid_vote_is_reported_for_any_thread_count():
    votes = VOTES.copy()
    votes[43_700:, 5] = 99
    for threads in [1, 2]:
        with pytest.raises(InputError, match="row 43700, head 5"):
            certify(votes, 41, threads=threads)


def test_concurrent_calls_match_sequential_calls():
    def certify_with_coverage(coverage):
        lost = np.arange(24) < coverage
        return np.vstack(
            [*certify(VOTES, 41, coverage), could_change(VOTES, lost, **FILTER_OPTIONS)]
        )

    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(
            list(pool.map(certify_with_coverage, range(1, 5))),
            list(map(certify_with_coverage, range(1, 5))),
        )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_thread_count_is_bounded_by_option_input_size_and_affinity():
    process = run_in_subprocess("""
        cores = os.sched_getaffinity(0)
        votes = create_votes(2_000_000)
        assert count_started_threads(lambda: certify(votes, threads=1)) == 0
        small_votes = create_votes(10_000)
        assert count_started_threads(lambda: [certify(small_votes) for _ in range(100)]) == 0
        counts = (count_started_threads(lambda: certify(votes, threads=2)) for _ in range(50))
        assert len(cores) == 1 or 1 in counts
        os.sched_setaffinity(0, [min(cores)])
        assert count_started_threads(lambda: certify(votes, threads=8)) == 0
    """)
    assert process.returncode == 0, process.stderr


def test_keyboard_interrupt_cancels_long_calls():
    process = run_in_subprocess("""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        distances = np.broadcast_to(np.float32(1), (2_000_000, 2_000_000))
        for call in [
            lambda: certify(create_votes(10_000_000, 65_535), threads=1),
            lambda: certify(create_votes(10_000_000, 65_535)),
            lambda: trust_set(distances, 0.5),
        ]:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                call()
            except KeyboardInterrupt:
                print(certify([[1, 1, 1]], 2).duration[0])
    """)
    assert process.stdout.split() == ["1"] * 3, process.stderr


def test_child_can_certify_after_fork_during_call():
    process = run_in_subprocess("""
        caller = threading.Thread(target=certify, args=[create_votes(5_000_000)])
        caller.start()
        if os.fork() == 0:
            os._exit(int(certify(create_votes(500_000), 2).duration.min()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert process.stdout == "11\n", process.stderr


def test_python_can_exit_while_daemon_threads_are_in_calls():
    process = run_in_subprocess("""
        import time
        def certify_forever(votes):
            while True:
                certify(votes)
        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)
        sys.modules["slow_exit"] = SlowExit()
        for votes in create_votes(1000), create_votes(10_000_000, 65_535):
            threading.Thread(target=certify_forever, args=[votes], daemon=True).start()
        time.sleep(0.02)
    """)
    assert (process.returncode, process.stderr) == (0, "")


def test_environment_variable_selects_instruction_set():
    process = run_in_subprocess("print(certify(create_votes(1)).label)", TEMPREG_SIMD="baseline")
    assert process.stdout == "[1]\n"
    assert "set it to baseline" in run_in_subprocess("", TEMPREG_SIMD="mmx").stderr
