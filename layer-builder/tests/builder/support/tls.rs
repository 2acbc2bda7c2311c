//! A private CA's TLS in front of a mock, and a proxy in front of that.

use std::{
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
};

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use super::Registry;

/// Leads to this machine, yet is no loopback address: the builder treats it as any outside host.
pub const OUTSIDE: &str = "0.0.0.0";

pub struct Tls {
    pub port: u16,
    pub ca_file: PathBuf,
    _folder: TempDir,
}

impl Tls {
    pub async fn in_front_of(registry: &Registry) -> Self {
        let folder = TempDir::new().unwrap();
        let issue = |arguments: &str| {
            let common = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
            let mut openssl = Command::new("openssl");
            let output = openssl
                .args(common.split(' ').chain(arguments.split(' ')))
                .current_dir(&folder)
                .output();
            assert!(
                output.as_ref().is_ok_and(|output| output.status.success()),
                "openssl: {output:?}"
            );
        };
        issue("-subj /CN=ca -keyout ca.key -out ca.pem");
        issue(&format!(
            "-subj /CN=mock -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
             -addext basicConstraints=CA:false -addext subjectAltName=IP:127.0.0.1,IP:{OUTSIDE}"
        ));
        let chain = vec![CertificateDer::from_pem_file(folder.path().join("cert.pem")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(folder.path().join("key.pem")).unwrap();
        let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap();

        let (acceptor, behind) = (TlsAcceptor::from(Arc::new(config)), registry.port);
        let port = listen(move |client| {
            let handshake = acceptor.accept(client);
            async move {
                let mut server = TcpStream::connect(("127.0.0.1", behind)).await?;
                copy_bidirectional(&mut handshake.await?, &mut server).await
            }
        });
        Self { port: port.await, ca_file: folder.path().join("ca.pem"), _folder: folder }
    }
}

/// Tunnels each `CONNECT` to the port that it names, always on loopback.
pub struct Proxy {
    pub port: u16,
    /// The head of each request.
    pub seen: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    pub async fn start() -> Self {
        let seen = Arc::<Mutex<Vec<String>>>::default();
        let log = seen.clone();
        let port = listen(move |client| {
            let log = log.clone();
            async move {
                let (mut client, mut head) = (BufReader::new(client), String::new());
                while client.read_line(&mut head).await? > "\r\n".len() {}
                log.lock().unwrap().push(head.clone());
                let target = head.strip_prefix("CONNECT ").unwrap().split(' ').next().unwrap();
                let port: u16 = target.rsplit(':').next().unwrap().parse().unwrap();
                let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                copy_bidirectional(&mut client, &mut server).await
            }
        });
        Self { port: port.await, seen }
    }
}

/// Serves until the test's runtime ends.
async fn listen<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> u16
where
    F: Future<Output = std::io::Result<(u64, u64)>> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client));
        }
    });
    port
}
