//! Checks a spec against the API's rules and the host's settings, and fills in its defaults.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::RangeInclusive,
    time::Duration,
};

use bytesize::ByteSize;
use lamina_net::Policy;
use lamina_proto::v1::{
    FetchMode, Mount, Network, PublishedPort, Rootfs, SandboxSpec, Upper, Vmm, mount,
    network::Mode, upper,
};

use crate::{
    Config,
    config::{DefaultUpper, DefaultVmm},
    error::{Error, Result},
    process::check_env,
};

/// How long commands get between the stop signal and SIGKILL, as in Docker.
pub(crate) const DEFAULT_GRACE: Duration = Duration::from_secs(10);

const VCPUS: RangeInclusive<u32> = 1..=64;
const MEMORY: RangeInclusive<ByteSize> = ByteSize::mib(96)..=ByteSize::gib(512);
const DISK: RangeInclusive<ByteSize> = ByteSize::mib(16)..=ByteSize::tib(15);
const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 1024;
const MAX_MOUNTS: usize = 64;
const MAX_PORTS: usize = 64;
const MAX_LAYER_IMAGES: usize = 64;
/// Each volume takes one of the VM's 32 PCI slots.
const MAX_VOLUMES: usize = 16;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(Error::Invalid(format!($($message)+)));
        }
    };
}

pub(crate) fn complete(mut spec: SandboxSpec, config: &Config) -> Result<SandboxSpec> {
    require!(!spec.image.is_empty(), "the spec names no image");
    let known = Vmm::try_from(spec.vmm)
        .and(Rootfs::try_from(spec.rootfs))
        .and(FetchMode::try_from(spec.fetch));
    require!(known.is_ok(), "the spec has a vmm, rootfs or fetch that this release does not know");
    fill_defaults(&mut spec, config);

    for (what, name) in [("name", &spec.name), ("host name", &spec.hostname)] {
        require!(
            name.is_empty() || is_name(name),
            "the {what} {name:?} must be up to 63 letters, digits, '_', '.' and '-', and start with a letter or digit"
        );
    }
    require!(
        VCPUS.contains(&spec.vcpus),
        "vcpus must be from {} to {}",
        VCPUS.start(),
        VCPUS.end()
    );
    check_size("memory", spec.memory_bytes, &MEMORY)?;
    if let Some(upper::Kind::Disk(disk)) = upper(&spec) {
        check_size("a disk upper", disk.size_bytes, &DISK)?;
    }
    check_labels(&spec)?;
    check_env(&spec.env)?;
    require!(
        !spec.user.contains('\0') && !spec.working_dir.contains('\0'),
        "a user or folder cannot hold a NUL byte"
    );
    check_span("lifetime", spec.lifetime)?;
    check_span("idle timeout", spec.idle_timeout)?;
    require!(
        spec.layer_images.len() <= MAX_LAYER_IMAGES,
        "at most {MAX_LAYER_IMAGES} images can be layered"
    );
    check_mounts(&mut spec.mounts)?;
    require!(spec.ports.len() <= MAX_PORTS, "at most {MAX_PORTS} ports can be published");
    for port in &mut spec.ports {
        port.host_address = host_address(port)?.ip().to_string();
        check_guest_port(port.guest_port)?;
    }
    admit(&spec, config).map(|()| spec)
}

/// Checks what the operator may have changed since the sandbox was created.
pub(crate) fn admit(spec: &SandboxSpec, config: &Config) -> Result<()> {
    let network = spec.network.clone().unwrap_or_default();
    if let Some(policy) = policy(&network)? {
        config.network.admit(&policy)?;
    }
    if network.mode() == Mode::User {
        require!(spec.vmm() != Vmm::Crosvm, "user networking needs QEMU");
        if !config.allow_user_network {
            return Err(Error::NotAllowed("user networking (`allow_user_network`)".into()));
        }
    }
    if !spec.ports.is_empty() && !config.allow_published_ports {
        return Err(Error::NotAllowed("publishing ports (`allow_published_ports`)".into()));
    }
    Ok(())
}

fn fill_defaults(spec: &mut SandboxSpec, Config { defaults, .. }: &Config) {
    if spec.vcpus == 0 {
        spec.vcpus = defaults.vcpus;
    }
    if spec.memory_bytes == 0 {
        spec.memory_bytes = defaults.memory.as_u64();
    }
    if spec.rootfs() == Rootfs::Unspecified {
        spec.set_rootfs(Rootfs::Merged);
    }
    if spec.vmm() == Vmm::Unspecified {
        let user_network =
            spec.network.as_ref().is_some_and(|network| network.mode() == Mode::User);
        spec.set_vmm(match defaults.vmm {
            DefaultVmm::Crosvm => Vmm::Crosvm,
            DefaultVmm::Auto if !user_network => Vmm::Unspecified,
            DefaultVmm::Auto | DefaultVmm::Qemu => Vmm::Qemu,
        });
    }
    let upper = spec.upper.get_or_insert_default().kind.get_or_insert(match defaults.upper {
        DefaultUpper::Tmpfs => upper::Kind::Tmpfs(upper::Tmpfs::default()),
        DefaultUpper::Disk => upper::Kind::Disk(upper::Disk::default()),
    });
    if let upper::Kind::Disk(upper::Disk { size_bytes: size @ 0 }) = upper {
        *size = defaults.disk_size.as_u64();
    }
}

pub(crate) fn upper(spec: &SandboxSpec) -> Option<&upper::Kind> {
    spec.upper.as_ref().and_then(|Upper { kind }| kind.as_ref())
}

/// The names of all the images in a spec, each once.
pub(crate) fn image_names(spec: &SandboxSpec) -> BTreeSet<&str> {
    let mounted = spec.mounts.iter().filter_map(|mount| match &mount.source {
        Some(mount::Source::Image(name)) => Some(name),
        _ => None,
    });
    [&spec.image].into_iter().chain(&spec.layer_images).chain(mounted).map(String::as_str).collect()
}

/// The policy of a filtered network.
pub(crate) fn policy(network: &Network) -> Result<Option<Policy>> {
    let mode =
        Mode::try_from(network.mode).map_err(|_| Error::Invalid("unknown network mode".into()))?;
    require!(
        network.allow.is_empty() || mode == Mode::Allow,
        "an allow list needs the network mode ALLOW"
    );
    match mode {
        Mode::Public => Ok(Some(Policy::public())),
        Mode::Allow => Policy::allow(&network.allow)
            .map(Some)
            .map_err(|error| Error::Invalid(error.to_string())),
        Mode::Unspecified | Mode::None | Mode::User => {
            require!(
                network.bandwidth_bytes_per_second == 0,
                "a bandwidth limit needs a public or allow network"
            );
            Ok(None)
        }
    }
}

pub(crate) fn host_address(port: &PublishedPort) -> Result<SocketAddr> {
    let ip = match port.host_address.as_str() {
        "" => IpAddr::from(Ipv4Addr::LOCALHOST),
        text => {
            text.parse().map_err(|_| Error::Invalid(format!("{text:?} is not an IP address")))?
        }
    };
    let number = port
        .host_port
        .try_into()
        .map_err(|_| Error::Invalid(format!("{} is not a port", port.host_port)))?;
    Ok(SocketAddr::new(ip, number))
}

pub(crate) fn check_guest_port(port: u32) -> Result<()> {
    require!((1..=65535).contains(&port), "{port} is not a port");
    Ok(())
}

/// A duration that has been checked.
pub(crate) fn duration(span: Option<prost_types::Duration>) -> Option<Duration> {
    span?.try_into().ok()
}

pub(crate) fn check_span(what: &str, span: Option<prost_types::Duration>) -> Result<()> {
    const CENTURY: Duration = Duration::from_hours(100 * 366 * 24);
    let valid =
        span.is_none() || duration(span).is_some_and(|span| !span.is_zero() && span <= CENTURY);
    require!(valid, "the {what} must be positive, and under a century");
    Ok(())
}

pub(crate) fn check_labels(spec: &SandboxSpec) -> Result<()> {
    require!(spec.labels.len() <= MAX_LABELS, "a sandbox takes at most {MAX_LABELS} labels");
    let valid = spec
        .labels
        .iter()
        .all(|(key, value)| !key.is_empty() && key.len() + value.len() <= MAX_LABEL_BYTES);
    require!(
        valid,
        "a label needs a key, and takes at most {MAX_LABEL_BYTES} bytes with its value"
    );
    Ok(())
}

fn check_size(what: &str, bytes: u64, range: &RangeInclusive<ByteSize>) -> Result<()> {
    let size = ByteSize(bytes);
    require!(
        range.contains(&size),
        "{what} must be from {} to {}, not {size}",
        range.start(),
        range.end()
    );
    Ok(())
}

/// Also puts the paths in their plain form, and parents before their children.
fn check_mounts(mounts: &mut [Mount]) -> Result<()> {
    require!(mounts.len() <= MAX_MOUNTS, "a sandbox takes at most {MAX_MOUNTS} mounts");
    let volumes =
        mounts.iter().filter(|mount| matches!(mount.source, Some(mount::Source::Volume(_))));
    require!(volumes.count() <= MAX_VOLUMES, "a sandbox takes at most {MAX_VOLUMES} volumes");
    for Mount { path, source } in mounts.iter_mut() {
        let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        let valid = path.starts_with('/')
            && !path.contains('\0')
            && !names.is_empty()
            && !names.contains(&"..");
        require!(
            valid,
            "the mount point {path:?} must be an absolute path below \"/\", with no \"..\""
        );
        require!(source.is_some(), "the mount at {path:?} has no source");
        *path = format!("/{}", names.join("/"));
    }
    mounts.sort_by(|a, b| a.path.cmp(&b.path));
    for pair in mounts.windows(2) {
        require!(pair[0].path != pair[1].path, "two mounts are at {:?}", pair[0].path);
    }
    Ok(())
}

fn is_name(text: &str) -> bool {
    text.len() <= 63
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}
