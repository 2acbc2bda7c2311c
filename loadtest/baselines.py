"""Boots a guest whose root comes over virtio-blk or virtio-fs, in Lamina's own QEMU and kernel.

The command line is that of a live sandbox with its pack and agent replaced, so it follows the
product. Both servers read through the host's page cache, and the guest may cache all it reads.
"""

import io
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase
from typing import TextIO

from home import IN_MEMORY, INHERITED, MEMORY_MIB, START_SECONDS, Home
from measure import busybox, run, scratch

ROOT_ARGUMENTS = ("root=", "rootfstype=", "rootflags=", "rootwait", "init=", "rdinit=", "dm-mod.")
BOOT_FOLDERS = ["dev", "proc", "storage", "new"]

# The mounts and the cgroups are those that the agent makes.
INIT = """#!/busybox sh
set -e
/busybox mount -t proc proc /proc
/busybox mount -t devtmpfs dev /dev || true
mount -t tmpfs -o mode=755 storage /storage
cd /storage
mkdir upper work
{mount_lowers}
mount -t overlay -o lowerdir={lowers},upperdir=upper,workdir=work \\
    -o redirect_dir=off,metacopy=off,index=off,xino=on overlay /new
cd /new
mkdir -p dev proc sys tmp
mount -t proc proc proc
mount -t sysfs sys sys
mount -t cgroup2 cgroups sys/fs/cgroup
mount --bind /dev dev
mkdir dev/shm
mount -t tmpfs shm dev/shm
mount -t tmpfs tmp tmp
cd sys/fs/cgroup
for level in workload command; do
    echo +cpu +memory +pids >cgroup.subtree_control
    mkdir $level
    cd $level
done
echo $$ >cgroup.procs
until [ -e /dev/vport*p1 ]; do sleep 0.01; done
exec 0<>"$(echo /dev/vport*p1)" 1>&0
export PATH=/usr/local/bin:/usr/bin:/bin
exec /busybox chroot /new {command}
"""

Option = tuple[str, ...]


@dataclass(frozen=True)
class Disks:
    """EROFS layers on virtio-blk, topmost first."""

    blobs: list[Path]

    def mounts(self) -> list[str]:
        # The first disk is the one that the guest boots from.
        return [f"-t erofs -o ro /dev/vd{ascii_lowercase[1 + n]}" for n in range(len(self.blobs))]


@dataclass(frozen=True)
class Tree:
    """An unpacked image on virtio-fs."""

    folder: Path
    virtiofsd: str

    def mounts(self) -> list[str]:
        return ["-t virtiofs -o ro lower"]


@dataclass(frozen=True)
class Baseline:
    pid: int
    # The command's input and output.
    requests: TextIO
    answers: TextIO

    def paragraph(self) -> str:
        """The output up to the next empty line."""
        text = "".join(takewhile(str.strip, self.answers))
        return text or sys.exit("a guest's command failed")


def find_virtiofsd() -> str | None:
    """Never the one that `make test` builds, which is not optimised."""
    packaged = ["/usr/libexec/virtiofsd"]
    # The older server in C needs root.
    if os.geteuid() == 0:
        packaged.append("/usr/lib/qemu/virtiofsd")
    found = filter(None, map(shutil.which, [*packaged, "virtiofsd"]))
    return next((path for path in found if not path.endswith("/lamina/dev/bin/virtiofsd")), None)


class Qemu:
    """What is left of a sandbox's command line without its root."""

    def __init__(self, home: Home, image: str, folder: Path) -> None:
        self._lamina = home.lamina
        with home.sandbox(image, "--vmm=qemu", IN_MEMORY) as sandbox:
            self._program, *words = sandbox.vmm_command()
            options = group(words)
            pmem = next(each for each in options if each[-1].startswith("virtio-pmem"))
            kept = [each for each in options if each != pmem and not is_replaced(each)]
            for file in sandbox.inherited([each[-1] for each in kept]):
                shutil.copyfile(file, folder / file.name)
        self._bus = pmem[-1].split(",")[0].removeprefix("virtio-pmem")
        self._options = [tuple(INHERITED.sub(rf"{folder}/\1", w) for w in each) for each in kept]
        self.accelerator = "emulated" if sandbox.emulated else "KVM"

    @contextmanager
    def boot(self, lower: Disks | Tree, command: Sequence[str]) -> Iterator[Baseline]:
        with ExitStack() as held:
            folder = held.enter_context(scratch())
            write_boot_tar(folder / "boot.tar", lower.mounts(), command)
            run([self._lamina, "convert", folder / "boot.tar", folder / "boot"])
            words = [w for each in self._options for w in adapt(each, isinstance(lower, Tree))]
            words += self._disk(folder / "boot", 0)
            if isinstance(lower, Tree):
                held.enter_context(serving(lower, folder))
                words += ["-chardev", "socket,id=lower,path=lower.sock"]
                words += ["-device", f"vhost-user-fs{self._bus},chardev=lower,tag=lower"]
            else:
                words += [w for n, blob in enumerate(lower.blobs) for w in self._disk(blob, 1 + n)]

            ours, theirs = map(held.enter_context, socket.socketpair())
            words += ["-chardev", f"socket,id=agent,fd={theirs.fileno()}"]
            vmm = held.enter_context(running([self._program, *words], folder, theirs.fileno()))
            theirs.close()
            streams = ours.makefile("w"), ours.makefile("r")
            yield Baseline(vmm.pid, *map(held.enter_context, streams))

    def _disk(self, blob: Path, number: int) -> list[str]:
        drive = f"id=disk{number},file={blob},format=raw,if=none,readonly=on,cache=writeback"
        return ["-drive", drive, "-device", f"virtio-blk{self._bus},drive=disk{number}"]


def group(words: list[str]) -> list[Option]:
    options: list[Option] = []
    for word in words:
        options.append((word,) if word.startswith("-") else (*options.pop(), word))
    return options


def is_replaced(option: Option) -> bool:
    ours = {"id=pack", "id=agent", "id=monitor"}
    return option[0] in ("-initrd", "-mon") or bool(ours & set(option[-1].split(",")))


def adapt(option: Option, shared_memory: bool) -> Option:
    """A guest with no pack gets no memory for the pack's page structures."""
    name, value = option[0], option[-1]
    if name == "-append":
        kept = [word for word in value.split() if not word.startswith(ROOT_ARGUMENTS)]
        return name, " ".join(["root=/dev/vda rootfstype=erofs rootwait ro init=/init", *kept])
    if name == "-m":
        return name, f"{MEMORY_MIB}M"
    if name == "-object" and "id=ram" in value.split(","):
        # A vhost-user server reads the guest's memory directly.
        kind = "memfd,share=on" if shared_memory else "ram"
        return name, f"memory-backend-{kind},id=ram,size={MEMORY_MIB}M"
    return option


def write_boot_tar(path: Path, mounts: list[str], command: Sequence[str]) -> None:
    init = INIT.format(
        mount_lowers="\n".join(f"mkdir {n}; mount {how} {n}" for n, how in enumerate(mounts)),
        lowers=":".join(map(str, range(len(mounts)))),
        command=shlex.join(["/usr/bin/env", *command]),
    )
    with tarfile.open(path, "w") as tar:

        def add(name: str, kind: bytes, data: bytes = b"") -> None:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.size = kind, 0o755, len(data)
            tar.addfile(entry, io.BytesIO(data))

        for name in BOOT_FOLDERS:
            add(name, tarfile.DIRTYPE)
        add("init", tarfile.REGTYPE, init.encode())
        add("busybox", tarfile.REGTYPE, busybox().read_bytes())


@contextmanager
def running(command: list[str], folder: Path, *inherited: int) -> Iterator[subprocess.Popen[bytes]]:
    """What the program prints is shown only after a failure."""
    log = folder / f"{Path(command[0]).name}.log"
    with log.open("wb") as out:
        child = subprocess.Popen(
            command,
            cwd=folder,
            pass_fds=inherited,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=out,
        )
    try:
        yield child
    except (OSError, SystemExit):
        print(log.read_text(errors="replace"), file=sys.stderr)
        raise
    finally:
        child.kill()
        child.wait()


@contextmanager
def serving(tree: Tree, folder: Path, options: str = "cache=always") -> Iterator[None]:
    # The older server in C and the one in Rust both take these options.
    command = [tree.virtiofsd, "--socket-path=lower.sock", "--thread-pool-size=0"]
    command += ["-o", f"source={tree.folder}", "-o", options]
    with running(command, folder) as server:
        deadline = time.monotonic() + START_SECONDS
        while not (folder / "lower.sock").exists():
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit("virtiofsd did not start")
            time.sleep(0.01)
        yield
