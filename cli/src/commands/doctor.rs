//! `lamina doctor`.

use std::path::PathBuf;

use anyhow::Result;
use lamina_host::Machine;
use lamina_proto::v1::ListImagesRequest;

use crate::{
    client::{Client, find_server},
    contexts::Context,
    failure,
    home::Home,
    output::Table,
};

/// What was found, or what its lack means.
type Finding = Result<String, String>;

/// Fails unless `lamina run` has all that it needs.
pub async fn run(context: Option<Context>) -> Result<u8> {
    let (home, machine, server) =
        (Home::locate()?, Machine::probe(), find_server(context.as_ref()).await?);
    let is_elsewhere = context.is_some();
    let service = Client::with(context, async |client| {
        Ok(client
            .images()
            .list_images(ListImagesRequest { page_size: 1, ..Default::default() })
            .await?)
    });
    let service = service.await.map_err(|error| failure::describe(&error));
    let kernel = lamina_kernel::find()
        .map(|path| path.display().to_string())
        .map_err(|error| error.to_string());
    let is_ready = service.is_ok() && (server.is_some() || (kernel.is_ok() && machine.has_vmm()));

    let described = match server {
        Some(address) => address.to_string(),
        None => format!(
            "embedded, in {} with the store {}",
            home.path().display(),
            home.store_location()?
        ),
    };
    let emulated =
        |why| format!("{why}; guests are emulated, which is slow and no security boundary");
    let mut findings = vec![
        ("service", service.map(|_| described)),
        ("guest kernel", kernel),
        ("KVM", machine.kvm.map(|()| "/dev/kvm".to_owned()).map_err(emulated)),
        ("crosvm", program(machine.crosvm, "not on PATH; QEMU is used instead")),
        ("QEMU", program(machine.qemu, "not on PATH; install qemu-system-x86")),
        (
            "virtiofsd",
            program(
                machine.virtiofsd,
                "not found; -v and --upper dir need it; try `cargo install --locked virtiofsd`",
            ),
        ),
        ("mke2fs", program(machine.mke2fs, "not found; --upper disk needs e2fsprogs")),
        ("filtered network", filtered_network()),
    ];
    if is_elsewhere {
        // What this machine has says nothing of that one.
        findings.truncate(1);
    }
    let rows = findings.into_iter().map(|(name, finding)| {
        let verdict = if finding.is_ok() { "yes" } else { "no" };
        [name.to_owned(), verdict.to_owned(), finding.unwrap_or_else(|lack| lack)]
    });
    Table::new(["CHECK", "OK", "DETAIL"], rows).print()?;
    Ok(if is_ready { 0 } else { failure::FAILED })
}

fn program(path: Option<PathBuf>, lack: &str) -> Finding {
    path.map(|path| path.display().to_string()).ok_or_else(|| lack.to_owned())
}

fn filtered_network() -> Finding {
    match lamina_net::check_host().map_err(|error| lamina_proto::describe(&error))? {
        warnings if warnings.is_empty() => Ok("--net public and --net allow".to_owned()),
        warnings => Ok(warnings.join("; ")),
    }
}
