//! Whether a host, and a tenant on it, have room for one more sandbox.
//!
//! Use is summed from the sandboxes' records at each decision. There is no counter that a crash
//! could leave wrong.

mod boots;
#[cfg(test)]
mod tests;

use bytesize::ByteSize;
use lamina_proto::v1::{sandbox::State, upper};
use serde::{Deserialize, Serialize};

pub(crate) use self::boots::{Boots, Ticket};
use crate::{
    Config,
    error::{Error, Result},
    sandbox::spec,
    state::Record,
    vm,
};

/// How many vCPUs share each of the host's CPUs, unless its operator says otherwise.
const VCPUS_PER_CPU: u64 = 64;

/// The most that some sandboxes may take together. What is not set has no limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    /// Running or stopped.
    sandboxes: Option<u64>,
    vcpus: Option<u64>,
    memory: Option<ByteSize>,
    /// The sizes of disk uppers, running or stopped.
    disk: Option<ByteSize>,
}

#[derive(Clone, Copy, Debug)]
enum Resource {
    Sandboxes,
    Vcpus,
    Memory,
    Disk,
}

impl Limits {
    /// Takes what is not set from `other`.
    fn or(self, other: Self) -> Self {
        Self {
            sandboxes: self.sandboxes.or(other.sandboxes),
            vcpus: self.vcpus.or(other.vcpus),
            memory: self.memory.or(other.memory),
            disk: self.disk.or(other.disk),
        }
    }

    /// Takes what is not set from the size of this machine.
    pub fn or_this_machine(self) -> Self {
        let system = rustix::system::sysinfo();
        self.or(Self {
            vcpus: Some(crate::machine::cpus() as u64 * VCPUS_PER_CPU),
            memory: Some(ByteSize(system.totalram.saturating_mul(system.mem_unit.into()))),
            ..Self::default()
        })
    }

    /// The first limit that `new` would break beside `others`, in words.
    fn broken_by(&self, new: &Record, others: &[&Record]) -> Option<String> {
        let limits = [
            (Resource::Sandboxes, self.sandboxes),
            (Resource::Vcpus, self.vcpus),
            (Resource::Memory, self.memory.map(|size| size.as_u64())),
            (Resource::Disk, self.disk.map(|size| size.as_u64())),
        ];
        limits.into_iter().find_map(|(resource, limit)| {
            let (limit, wanted) = (limit?, resource.taken_by(new));
            let used: u64 = others.iter().map(|other| resource.taken_by(other)).sum();
            (wanted > 0 && used + wanted > limit).then(|| {
                let name = format!("{resource:?}").to_lowercase();
                let [wanted, used, limit] = [wanted, used, limit].map(|it| resource.spell(it));
                format!("`{name}` is limited to {limit}, {used} is taken, and this needs {wanted}")
            })
        })
    }
}

impl Resource {
    fn taken_by(self, record: &Record) -> u64 {
        match (self, spec::upper(&record.spec)) {
            (Self::Sandboxes, _) => 1,
            (Self::Disk, Some(upper::Kind::Disk(disk))) => disk.size_bytes,
            (Self::Disk, _) => 0,
            _ if record.state() == State::Stopped => 0,
            (Self::Vcpus, _) => record.spec.vcpus.into(),
            (Self::Memory, _) => vm::memory_bytes(record.spec.memory_bytes, record.pack_bytes),
        }
    }

    fn spell(self, amount: u64) -> String {
        match self {
            Self::Sandboxes | Self::Vcpus => amount.to_string(),
            Self::Memory | Self::Disk => ByteSize(amount).to_string(),
        }
    }
}

/// Admits `new`, which is starting, beside `all` of the host's sandboxes. It may be among those.
pub(crate) fn admit(new: &Record, all: &[Record], config: &Config) -> Result<()> {
    let mut others: Vec<_> = all.iter().filter(|other| other.id != new.id).collect();
    let capacity = config.capacity.or_this_machine();
    if let Some(why) = capacity.broken_by(new, &[]) {
        return Err(Error::Unsupported(format!("the sandbox can never fit this host: {why}")));
    }
    let is_full = capacity.broken_by(new, &others).is_some();

    others.retain(|other| other.tenant == new.tenant);
    let quota = config.tenants.get(&new.tenant).copied().unwrap_or_default().or(config.quota);
    match quota.broken_by(new, &others) {
        Some(why) => Err(Error::Quota(format!("tenant {} is at its quota: {why}", new.tenant))),
        // What other tenants use is not this one's to know.
        None if is_full => Err(Error::Overloaded("the host is at its `capacity`".into())),
        None => Ok(()),
    }
}
