//! crosvm's command line. Its own sandbox stays on: each device runs in a jail.

use std::{os::fd::AsRawFd, path::Path, process::Command};

use super::{AGENT_SOCKET, Devices, KERNEL_ARGUMENTS, Nic, child};
use crate::error::{Error, Result};

pub(super) fn command(program: &Path, devices: &Devices<'_>) -> Result<Command> {
    let hardware = devices.hardware;
    let mut command = child::command(program);
    command.args([
        "--no-syslog",
        "--log-level",
        "warn",
        "run",
        "--no-usb",
        "--no-rng",
        "--balloon-page-reporting",
        // Only advice, which a host follows if `transparent_hugepage/shmem_enabled` says so.
        "--hugepages",
    ]);
    command.arg("--pivot-root").arg(&devices.empty_folder);
    let mut add = |option: &str, value: &str| {
        command.args([option, value]);
    };

    add("--cpus", &hardware.vcpus.to_string());
    add("--mem", &devices.memory_mib.to_string());
    add("--initrd", &devices.initramfs);
    add("--params", &format!("{KERNEL_ARGUMENTS} LAMINA_CHANNEL=hvc0"));
    add("--pmem", &format!("path={},ro=true", devices.pmem));
    add("--serial", "type=stdout,hardware=serial,console=true");
    add(
        "--serial",
        &format!(
            "type=unix-stream,hardware=virtio-console,path={AGENT_SOCKET},input-unix-stream=true"
        ),
    );

    if let Some(disk) = &hardware.disk {
        add("--block", &format!("path={disk},sparse=true"));
    }
    for share in &hardware.shares {
        add("--vhost-user", &format!("type=fs,socket={}", share.socket()));
    }
    match devices.nic {
        Nic::None => {}
        Nic::Tap(link) => {
            add("--net", &format!("tap-fd={},mac={}", link.tap().as_raw_fd(), link.mac()))
        }
        Nic::User => return Err(Error::Unsupported("user networking needs QEMU".into())),
    }
    command.arg(&devices.kernel);
    Ok(command)
}
