"""`scripts/fleet` and its load test, as a user runs them."""

import json
import os
import re
import signal
import subprocess
import unittest
from pathlib import Path

from measure import scratch

from .. import leftovers
from ..site import output_of
from ..waiting import PATIENCE_SECONDS, until
from .support import CHECKOUT

FLEET = CHECKOUT / "scripts/fleet"
SESSION = """
. "$1/env"
"$2" load --rate 2 --count 3 --patience 300 --out "$3"
! "$2" load --count 1 --images absent --pull never --out "$3/absent" || exit
lamina sandbox create "${LOAD_IMAGES%% *}" >"$3/id"
lamina sandbox inspect "$(cat "$3/id")" >"$3/sandbox.json"
"""


class Commands(unittest.TestCase):
    def test_a_fleet_takes_load_and_leaves_nothing_after_ctrl_c(self) -> None:
        with scratch() as out, scratch() as temporary, (out / "said").open("w") as log:
            fleet = subprocess.Popen(
                [FLEET],
                env=os.environ | {"TMPDIR": str(temporary)},
                stdout=log,
                start_new_session=True,
            )
            try:
                folder = until("the fleet", lambda: self.folder_of(fleet, out / "said"))
                table = output_of(["bash", "-ec", SESSION, "bash", folder, FLEET, out])
                vmm = json.loads((out / "sandbox.json").read_text())["vmm_pid"]
                self.assertIn(vmm, leftovers.find(folder))
            finally:
                os.killpg(fleet.pid, signal.SIGINT)
                status = fleet.wait(PATIENCE_SECONDS)

            self.assertEqual(status, 0)
            self.assertEqual(leftovers.find(folder), [])
            self.assertEqual(list(temporary.iterdir()), [])

            self.assertIn("| create | 3 |", table)
            report = json.loads((out / "load.json").read_text())
            self.assertEqual(report["phases"]["kernel"]["count"], 3)
            self.assertGreater(report["hit_rates"]["bytes"]["store"], 0)
            self.assertTrue((out / "load.png").read_bytes().startswith(b"\x89PNG"))
            absent = json.loads((out / "absent/load.json").read_text())
            self.assertEqual(absent["errors"], {"create IMAGE_NOT_FOUND": 1})

    def folder_of(self, fleet: subprocess.Popen[bytes], said: Path) -> Path | None:
        self.assertIsNone(fleet.poll())
        found = re.search(
            r"The logs are in (.*)/logs.*The fleet is up", said.read_text(), re.DOTALL
        )
        return Path(found[1]) if found else None
