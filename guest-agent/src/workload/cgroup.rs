//! One cgroup, held by its descriptor so that nothing that the workload mounts can hide it.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags},
    process::Pid,
};

use crate::sys::{Signal, if_present};

pub struct Cgroup(OwnedFd);

impl Cgroup {
    pub fn create_child(&self, name: &str) -> io::Result<Self> {
        rustix::fs::mkdirat(&self.0, name, Mode::from_raw_mode(0o755))?;
        self.child(name)
    }

    pub fn child(&self, name: &str) -> io::Result<Self> {
        self.open(name, OFlags::DIRECTORY).map(Self)
    }

    /// Fails with `ResourceBusy` while the child has processes.
    pub fn remove_child(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.0, name, AtFlags::REMOVEDIR)?)
    }

    pub fn read(&self, file: &str) -> io::Result<String> {
        io::read_to_string(File::from(self.open(file, OFlags::RDONLY)?))
    }

    pub fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        File::from(self.open(file, OFlags::WRONLY)?).write_all(value.to_string().as_bytes())
    }

    /// One counter of a file that has a name and a number on each line.
    pub fn counter(&self, file: &str, name: &str) -> io::Result<u64> {
        counter(&self.read(file)?, name)
    }

    pub fn oom_kills(&self) -> io::Result<u64> {
        self.counter("memory.events", "oom_kill")
    }

    /// Signals every process in this cgroup and below it. Only SIGKILL is sure to reach those that
    /// are forked meanwhile.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        if signal == Signal::KILL {
            return self.write("cgroup.kill", 1);
        }
        for pid in
            self.read("cgroup.procs")?.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
        {
            signal.send(pid)?;
        }
        for entry in Dir::read_from(&self.0)? {
            let entry = entry?;
            let name = entry.file_name();
            if entry.file_type() == FileType::Directory && name != c"." && name != c".." {
                if_present(
                    self.open(name, OFlags::DIRECTORY).and_then(|child| Self(child).signal(signal)),
                )?;
            }
        }
        Ok(())
    }

    fn open(&self, name: impl rustix::path::Arg, flags: OFlags) -> io::Result<OwnedFd> {
        Ok(rustix::fs::openat(&self.0, name, flags | OFlags::CLOEXEC, Mode::empty())?)
    }
}

impl From<OwnedFd> for Cgroup {
    fn from(folder: OwnedFd) -> Self {
        Self(folder)
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The number that follows `name` at the start of a line.
pub fn counter(text: &str, name: &str) -> io::Result<u64> {
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next());
    number(value.ok_or_else(|| io::Error::other(format!("the kernel reports no {name}")))?)
}

pub fn number(text: &str) -> io::Result<u64> {
    text.trim().parse().map_err(io::Error::other)
}
