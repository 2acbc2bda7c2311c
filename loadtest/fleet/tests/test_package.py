"""The package that scripts/deb makes."""

import os
import unittest
from pathlib import Path

from measure import scratch

from ..site import output_of
from .support import BINARIES, CHECKOUT

SERVICES = ["lamina-builder", "lamina-gateway", "lamina-host"]
CONTENTS = {
    *(f"./usr/bin/{program}" for program in ["lamina", *SERVICES]),
    *(f"./usr/lib/systemd/system/{service}.service" for service in SERVICES),
    "./usr/lib/lamina/vmlinux",
    "./usr/share/man/man1/lamina.1.gz",
    "./usr/share/man/man1/lamina-run.1.gz",
    "./usr/share/bash-completion/completions/lamina",
    "./usr/share/fish/vendor_completions.d/lamina.fish",
    "./usr/share/zsh/vendor-completions/_lamina",
}


@unittest.skipUnless(os.geteuid() == 0, "mounting a throwaway root needs root")
class Package(unittest.TestCase):
    def test_runs_a_sandbox_with_no_checkout_compiler_or_cache(self) -> None:
        with scratch() as folder:
            quickly = os.environ | {"DPKG_DEB_COMPRESSOR_TYPE": "none"}
            built = output_of([CHECKOUT / "scripts/deb", BINARIES, folder], quickly)
            package = Path(built.strip()).rename(folder / "lamina.deb")

            entries = output_of(["dpkg-deb", "--contents", package]).splitlines()
            self.assertEqual(CONTENTS - {entry.split()[-1] for entry in entries}, set())
            self.assertIn("qemu", output_of(["dpkg-deb", "--field", package, "Recommends"]))

            output_of([CHECKOUT / "scripts/small-image", folder / "image"])
            kernel = Path(output_of([BINARIES / "lamina", "setup"]).strip())
            hidden = [CHECKOUT, BINARIES, kernel.parent, Path.home()]
            private = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"]
            said = output_of([*private, Path(__file__).with_name("installed"), folder, *hidden])
            self.assertEqual(said.splitlines(), ["user: lamina", "enabled: 0", "hello"])
