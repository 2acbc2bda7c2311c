//! `lamina cache`.

use anyhow::Result;
use lamina_proto::v1::{CachedBlob, ListBlobsRequest};

use super::Format;
use crate::{
    client::{Client, all_pages},
    output::{Table, json, words},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the blobs that the host holds, and how much of each
    #[command(visible_alias = "list")]
    Ls {
        #[command(flatten)]
        format: Format,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<u8> {
        match self {
            Self::Ls { format } => list(client, format).await.map(|()| 0),
        }
    }
}

async fn list(client: &Client, format: Format) -> Result<()> {
    let blobs = all_pages(async |page_token| {
        let request = ListBlobsRequest { page_token, page_size: 0 };
        let page = client.cache().list_blobs(request).await?.into_inner();
        Ok((page.blobs, page.next_page_token))
    });
    let blobs = blobs.await?;
    if format.json {
        return Ok(json::print(&json::list(&blobs, json::blob))?);
    }
    Ok(Table::new(["BLOB", "SCOPE", "SIZE", "PRESENT", "FETCH"], blobs.iter().map(row)).print()?)
}

fn row(blob: &CachedBlob) -> [String; 5] {
    let percent = blob.present_bytes.saturating_mul(100).checked_div(blob.size_bytes);
    [
        blob.id.chars().take(12).collect(),
        blob.scope.clone(),
        words::size(blob.size_bytes),
        format!("{}%", percent.unwrap_or(100)),
        words::fetch(blob.fetch()),
    ]
}
