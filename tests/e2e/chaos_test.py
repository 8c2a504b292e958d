"""One of tests/support/chaos.py's jobs for each kind of fault."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import chaos


def test_no_fault_changes_the_output_or_loses_a_finished_file(tmp_path):
    folder = tmp_path.resolve()
    chaos.prepare(folder)

    def strike(first, fault):
        """A job may end before its fault comes. Every eighth seed has the same one."""
        seeds = range(first, 64, len(chaos.FAULTS))
        return any(fault in chaos.trial(folder, seed) for seed in seeds)

    # The job with a frozen daemon only waits, for half a minute, so the others go on beside it.
    order = sorted(enumerate(chaos.FAULTS), key=lambda pair: pair[1] != "frozen")
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda pair: strike(*pair), order)) == [True] * 8
