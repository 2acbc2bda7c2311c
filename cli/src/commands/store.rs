//! `lamina store`. These commands work on the store itself, with no service between.

use std::time::Duration;

use anyhow::{Result, ensure};
use lamina_blobstore::{GcOptions, Location, Store, Tally};
use serde_json::{Value, json};

use super::Format;
use crate::{
    args::values,
    home::Home,
    output::{self, json, words},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Delete what no image or sandbox needs, in two passes
    Gc(Gc),
    /// Find missing and damaged chunks, and mark them for the next pull to repair
    Verify {
        #[command(flatten)]
        format: Format,
    },
}

#[derive(clap::Args)]
pub struct Gc {
    /// How long garbage waits between the passes; with 0s one run makes both
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = values::duration)]
    grace: prost_types::Duration,
    /// Say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let store = existing_store().await?;
        match self {
            Self::Gc(gc) => gc.run(&store).await,
            Self::Verify { format } => verify(&store, format).await,
        }
    }
}

/// A mistyped store would otherwise pass for a sound and tidy one.
async fn existing_store() -> Result<Store> {
    let location = Home::locate()?.store_location()?;
    if let Location::Folder(folder) = &location {
        ensure!(
            tokio::fs::try_exists(folder).await?,
            "there is no store at {}; LAMINA_STORE names another",
            folder.display()
        );
    }
    Ok(Store::open(&location).await?)
}

impl Gc {
    async fn run(self, store: &Store) -> Result<()> {
        let options = GcOptions { grace: Duration::try_from(self.grace)?, dry_run: self.dry_run };
        let report = store.collect_garbage(options).await?;
        let due = report.due_time.map(|time| humantime::format_rfc3339_seconds(time).to_string());
        if self.format.json {
            let tally = |it: Tally| json!({ "objects": it.objects, "bytes": it.bytes });
            return Ok(json::print(&json!({
                "deleted": tally(report.deleted),
                "condemned": tally(report.condemned),
                "due_time": due,
            }))?);
        }
        let tally = |it: Tally| format!("{} objects, {}", it.objects, words::size(it.bytes));
        let verb = if self.dry_run { "would delete" } else { "deleted" };
        output::line(&format!("{verb} {}", tally(report.deleted)))?;
        if let Some(due) = due {
            output::line(&format!("{} wait for a run after {due}", tally(report.condemned)))?;
        }
        Ok(())
    }
}

async fn verify(store: &Store, format: Format) -> Result<()> {
    let report = store.verify().await?;
    if format.json {
        let images = report.images.iter();
        let images: Value = images
            .map(|(tenant, name)| json!({ "tenant": tenant.to_string(), "name": name.to_string() }))
            .collect();
        json::print(
            &json!({ "chunks": report.chunks, "faults": report.faults, "images": images }),
        )?;
    } else {
        output::line(&format!("checked {} chunks", report.chunks))?;
        report.faults.iter().try_for_each(|fault| output::line(fault))?;
        for (tenant, name) in &report.images {
            output::line(&format!("image {name} of tenant {tenant} is affected"))?;
        }
    }
    ensure!(
        report.faults.is_empty(),
        "the store is damaged; pull the affected images to repair it"
    );
    Ok(())
}
