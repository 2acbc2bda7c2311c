//! `lamina serve`, and clients of its API.

use std::path::PathBuf;

use lamina_proto::v1::{
    file_service_client::FileServiceClient, process_service_client::ProcessServiceClient,
    sandbox_service_client::SandboxServiceClient,
};
use lamina_service::Address;
use tonic::transport::Channel;

use super::{Home, Running};

/// While it runs, its home's CLI commands go through it. The clients need a tokio runtime.
pub struct Server {
    pub address: Address,
    socket: PathBuf,
    pub process: Running,
}

impl Server {
    #[track_caller]
    pub fn start(home: &Home) -> Self {
        let mut process = home.lamina(&["serve"]).env("LAMINA_LOG", "info").spawn();
        process.wait_for("listening on");
        let socket = home.path().join("lamina.sock");
        Self { address: Address::Unix(socket.clone()), socket, process }
    }

    pub fn channel(&self) -> Channel {
        lamina_service::connect(&self.socket)
    }

    pub fn sandboxes(&self) -> SandboxServiceClient<Channel> {
        SandboxServiceClient::new(self.channel())
    }

    pub fn processes(&self) -> ProcessServiceClient<Channel> {
        ProcessServiceClient::new(self.channel())
    }

    pub fn files(&self) -> FileServiceClient<Channel> {
        FileServiceClient::new(self.channel())
    }
}
