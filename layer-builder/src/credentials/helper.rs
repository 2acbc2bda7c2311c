//! Runs a `docker-credential-*` program.

use std::{
    io,
    process::{Output, Stdio},
    time::Duration,
};

use lamina_proto::v1::RegistryCredentials;
use serde::Deserialize;
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use super::CredentialsError;

/// Long enough for a person to unlock a key ring.
const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    #[serde(default)]
    username: String,
    #[serde(default)]
    secret: String,
}

pub(super) async fn ask(
    name: &str,
    server: &str,
) -> Result<Option<RegistryCredentials>, CredentialsError> {
    let program = format!("docker-credential-{name}");
    let failed = |problem: String| CredentialsError::Helper { program: program.clone(), problem };
    let output = timeout(DEADLINE, run(&program, server))
        .await
        .map_err(|_| failed(format!("did not answer within {DEADLINE:?}")))?
        .map_err(|error| failed(format!("cannot be run: {error}")))?;

    // What a helper prints may hold the secret, so no error repeats it.
    if !output.status.success() {
        let has_none = String::from_utf8_lossy(&output.stdout).contains("credentials not found");
        return if has_none {
            Ok(None)
        } else {
            Err(failed(format!("failed for {server} ({})", output.status)))
        };
    }
    let Answer { username, secret } = serde_json::from_slice(&output.stdout)
        .map_err(|_| failed("gave a malformed answer".into()))?;
    Ok(match username.as_str() {
        _ if secret.is_empty() => None,
        "<token>" => Some(RegistryCredentials { identity_token: secret, ..Default::default() }),
        _ => Some(RegistryCredentials { username, password: secret, ..Default::default() }),
    })
}

async fn run(program: &str, server: &str) -> io::Result<Output> {
    let mut command = Command::new(program);
    command
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true);
    let mut child = command.spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        match stdin.write_all(server.as_bytes()).await {
            // A helper that serves one registry need not read the question.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            written => written?,
        }
    }
    child.wait_with_output().await
}
