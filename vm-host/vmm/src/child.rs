//! A process that never outlives its supervisor.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::process::CommandExt,
    },
    path::Path,
    process::{Command, ExitStatus, Stdio},
};

use lamina_host_common::{Context, Result};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    io::{Errno, FdFlags, fcntl_setfd},
    process::{self, Pid, Signal},
    thread,
};

use crate::{
    console::Console,
    hardware::page_bytes,
    jail::{Jail, User},
};

/// Where a VM's processes run.
pub(crate) struct Place<'a> {
    pub folder: &'a Path,
    pub console: &'a Console,
    pub jail: &'a Jail,
}

/// Dropping this kills the process and all that it forked.
pub(crate) struct Child {
    process: tokio::process::Child,
    pid: u32,
}

impl Child {
    /// Must run on the supervisor's main thread, since the child dies with the thread that made it.
    pub fn spawn(
        mut command: Command,
        &Place { folder, console, jail }: &Place<'_>,
        user: Option<User>,
        inherited: &[BorrowedFd<'_>],
    ) -> Result<Self> {
        let inherited: Vec<_> = inherited.iter().map(AsRawFd::as_raw_fd).collect();
        let parent = process::getpid();
        let cgroup = jail.cgroup.as_ref().map(|cgroup| cgroup.members().try_clone()).transpose();
        let cgroup = cgroup.doing(|| "share a cgroup")?;
        // Where pages are over 4 KiB, a huge one has 32 MiB or more. The host's kernel would keep
        // filling those, and so take back all that a guest frees.
        let has_vast_pages = page_bytes() > 4096;
        let prepare = move || {
            if has_vast_pages {
                thread::disable_transparent_huge_pages(true)?;
            }
            if let Some(mut members) = cgroup.as_ref() {
                members.write_all(b"0")?;
            }
            user.as_ref().map_or(Ok(()), User::assume)?;
            // A change of user would undo this.
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() != Some(parent) {
                return Err(Errno::SRCH.into());
            }
            for &fd in &inherited {
                // SAFETY: the caller's borrow keeps each descriptor open until after the fork.
                fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
            }
            Ok(())
        };
        // SAFETY: the closure only makes system calls, which is safe between fork and exec.
        unsafe { command.pre_exec(prepare) };
        // Those that it forks into jails of their own show nothing else of whose they are.
        command.env("LAMINA_SANDBOX", folder).current_dir(folder).process_group(0);
        command.stdin(Stdio::null()).stdout(console.writer()?).stderr(console.error_writer()?);

        let as_whom = if user.is_some() { " as a user of its own (`jail.users`)" } else { "" };
        let action = format!("run {}{as_whom}", command.get_program().display());
        let process = tokio::process::Command::from(command).spawn().doing(|| action)?;
        Ok(Self { pid: process.id().unwrap_or_default(), process })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub async fn wait(&mut self) -> Result<ExitStatus> {
        self.process.wait().await.doing(|| format!("wait for process {}", self.pid))
    }

    pub async fn kill(mut self) {
        self.kill_group();
        if let Err(error) = self.wait().await {
            tracing::warn!(?error);
        }
    }

    /// Does nothing once the process is reaped, when its number may be another's.
    fn kill_group(&self) {
        let group = self.process.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
        if let Some(Err(error)) =
            group.map(|group| process::kill_process_group(group, Signal::KILL))
        {
            tracing::warn!(%error, self.pid, "cannot kill a process group");
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill_group();
    }
}

/// A command with none of the host's environment, which holds the store's credentials.
pub(crate) fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

/// A file that exists only in memory, for a child to inherit.
pub(crate) fn memory_file(name: &str, parts: &[&[u8]]) -> Result<File> {
    let create = || -> io::Result<File> {
        let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
        parts.iter().try_for_each(|part| file.write_all(part))?;
        Ok(file)
    };
    create().doing(|| format!("make the {name} file"))
}

/// A program that exists only in memory. Run it by its [`inherited_path`].
pub(crate) fn memory_program(name: &str, code: &[u8]) -> Result<File> {
    let create = || -> io::Result<File> {
        // Linux 6.3 added the flag, and a setting that makes it necessary.
        let mut file =
            File::from(match memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::EXEC) {
                Err(Errno::INVAL) => memfd_create(name, MemfdFlags::CLOEXEC),
                created => created,
            }?);
        file.write_all(code).map(|()| file)
    };
    create().doing(|| format!("load {name}, which `vm.memfd_noexec` must allow"))
}

/// The path at which a child that inherits `file` can open it.
pub(crate) fn inherited_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
