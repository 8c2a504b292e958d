"""A sample of tests/support/spellings.py, in a bucket."""

from tests.support import spellings


def test_no_spelling_harms_an_input_or_gives_half_an_output(bucket, daemon, tmp_path):
    spellings.check(spellings.InBucket(bucket, tmp_path), daemon, range(80))
