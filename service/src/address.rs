//! Where a service listens.

use std::{fmt, path::PathBuf, str::FromStr};

use http::uri::Authority;
use serde::Deserialize;

/// `unix:PATH`, `https://HOST:PORT` or `http://HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Address {
    /// A Unix socket, whose path may be of any length.
    Unix(PathBuf),
    /// Plain TCP.
    Tcp(Authority),
    /// TLS over TCP.
    Tls(Authority),
}

/// Text that is no [`Address`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an address: write unix:PATH, https://HOST:PORT or http://HOST:PORT")]
pub struct InvalidAddress(String);

impl FromStr for Address {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let authority = |rest: &str| {
            rest.trim_end_matches('/').parse::<Authority>().ok().filter(|it| it.port().is_some())
        };
        let address = match text.split_once(':') {
            Some(("unix", path)) => {
                let path = path.strip_prefix("//").unwrap_or(path);
                (!path.is_empty()).then(|| Self::Unix(path.into()))
            }
            Some(("http", rest)) => rest.strip_prefix("//").and_then(authority).map(Self::Tcp),
            Some(("https", rest)) => rest.strip_prefix("//").and_then(authority).map(Self::Tls),
            _ => None,
        };
        address.ok_or_else(|| InvalidAddress(text.into()))
    }
}

impl TryFrom<String> for Address {
    type Error = InvalidAddress;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp(authority) => write!(f, "http://{authority}"),
            Self::Tls(authority) => write!(f, "https://{authority}"),
        }
    }
}
