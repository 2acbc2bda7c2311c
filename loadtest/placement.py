#!/usr/bin/env python3
"""Prints what hosts fetch under the gateway's placement and under chance, in its own simulation."""

import subprocess
import sys
from pathlib import Path

TEST = ["cargo", "test", "--quiet", "--locked", "--package=lamina-placement", "placement_fetches"]

if __name__ == "__main__":
    sys.exit(subprocess.call([*TEST, "--", "--nocapture"], cwd=Path(__file__).parent))
