"""A sample of tests/support/spellings.py, on disk."""

from tests.support import spellings


def test_no_spelling_harms_an_input_or_gives_half_an_output(daemon, tmp_path):
    spellings.check(spellings.OnDisk(tmp_path), daemon, range(400))
