//! Keeps some of the guest's memory for the agent. With none left and no process to kill, as when
//! tmpfs files fill it, the kernel would panic.

use std::{fs::File, io, os::unix::fs::FileExt};

use super::cgroup::{Cgroup, counter};

const MIN_RESERVE: u64 = 8 << 20;
const MAX_RESERVE: u64 = 64 << 20;

pub struct Budget {
    meminfo: File,
    at_boot: Reading,
}

struct Reading {
    available: u64,
    in_tmpfs: u64,
}

impl Budget {
    pub fn measure() -> io::Result<Self> {
        let meminfo = File::open("/proc/meminfo")?;
        Ok(Self { at_boot: read(&meminfo)?, meminfo })
    }

    /// Limits `workload` to what was free at boot, less the reserve and the tmpfs files that the
    /// agent has written since, for which the kernel charges the agent.
    pub fn apply(&self, workload: &Cgroup) -> io::Result<()> {
        let not_the_agents = self.at_boot.in_tmpfs + workload.counter("memory.stat", "shmem")?;
        let written = read(&self.meminfo)?.in_tmpfs.saturating_sub(not_the_agents);
        workload
            .write("memory.max", self.at_boot.available.saturating_sub(self.reserve() + written))
    }

    /// Whether the agent can take more data. It may use half of the reserve for that.
    pub fn has_room(&self) -> io::Result<bool> {
        Ok(read(&self.meminfo)?.available > self.reserve() / 2)
    }

    fn reserve(&self) -> u64 {
        (self.at_boot.available / 16).clamp(MIN_RESERVE, MAX_RESERVE)
    }
}

fn read(meminfo: &File) -> io::Result<Reading> {
    let mut buffer = [0; 4096];
    let size = meminfo.read_at(&mut buffer, 0)?;
    let text = String::from_utf8_lossy(&buffer[..size]);
    Ok(Reading {
        available: counter(&text, "MemAvailable:")? * 1024,
        in_tmpfs: counter(&text, "Shmem:")? * 1024,
    })
}
