//! `lamina sandbox logs`.

use anyhow::Result;
use futures::future::try_join_all;
use lamina_proto::v1::{ProcessEvent, ReadLogsRequest, process_event::Event};

use super::processes;
use crate::{
    client::Client,
    session::{report_gap, stdio},
};

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox's ID or name
    sandbox: String,
    /// The command's ID [default: every command, in order of start]
    process: Option<u64>,
    /// Go on until the commands end
    #[arg(short, long)]
    follow: bool,
    /// Start at this byte of the command's output
    #[arg(long, value_name = "BYTES", requires = "process")]
    offset: Option<u64>,
}

impl Args {
    pub async fn run(self, client: &Client) -> Result<()> {
        if let Some(process_id) = self.process {
            return self.print(client, process_id).await;
        }
        // One command that never ends must not hide the others.
        let mut followed = Vec::new();
        for process in processes::list(client, &self.sandbox).await? {
            let print = self.print(client, process.id);
            if self.follow && process.exit.is_none() { followed.push(print) } else { print.await? }
        }
        try_join_all(followed).await.map(drop)
    }

    async fn print(&self, client: &Client, process_id: u64) -> Result<()> {
        let offset = self.offset.unwrap_or_default();
        let request = ReadLogsRequest {
            sandbox: self.sandbox.clone(),
            process_id,
            offset,
            follow: self.follow,
        };
        let mut events = client.processes().read_logs(request).await?.into_inner();
        while let Some(ProcessEvent { event }) = events.message().await? {
            match event {
                Some(Event::Output(output)) => stdio::replay(output).await?,
                Some(Event::Gap(gap)) => report_gap(gap),
                _ => {}
            }
        }
        Ok(())
    }
}
