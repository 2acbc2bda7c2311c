"""Runs the tests whose names hold the first argument."""

import signal
import sys
import unittest
from pathlib import Path

from .support import SHARED


def main(wanted: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    here = Path(__file__).parent
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{wanted}*"]
    suite = loader.discover(str(here), top_level_dir=str(here.parent.parent))
    if suite.countTestCases() == 0:
        sys.exit(f"error: no test of the fleet matches '{wanted}'")
    with SHARED:
        result = unittest.TextTestRunner(verbosity=2).run(suite)
    sys.exit(not result.wasSuccessful())


main(sys.argv[1])
