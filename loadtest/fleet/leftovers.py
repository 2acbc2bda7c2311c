"""Finds the processes of one fleet. Supervisors outlive their hosts, so parentage does not tell."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from .waiting import until

# Services get the fleet's folder in this variable, and their children inherit it.
MARK = "LOCAL_FLEET"


def find(folder: Path) -> list[int]:
    # A VMM inherits nothing, but is told its sandbox's folder.
    marks = [os.fsencode(f"\0{MARK}={folder}\0"), os.fsencode(f"\0LAMINA_SANDBOX={folder}/")]
    found = []
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            variables = b"\0" + Path("/proc", process, "environ").read_bytes()
            if any(mark in variables for mark in marks):
                found.append(int(process))
    return found


def kill(folder: Path) -> None:
    def none_was_left() -> bool:
        found = find(folder)
        for process in found:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        return not found

    until("the fleet's processes to end", none_was_left)
