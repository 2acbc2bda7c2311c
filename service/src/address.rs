//! Where a service listens.

use std::{fmt, path::PathBuf, str::FromStr};

use http::uri::Authority;
use serde::Deserialize;

/// `unix:PATH` or `http://HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Address {
    /// A Unix socket, whose path may be of any length.
    Unix(PathBuf),
    /// Plain TCP.
    Tcp(Authority),
}

/// Text that is no [`Address`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an address: write unix:PATH or http://HOST:PORT")]
pub struct InvalidAddress(String);

impl FromStr for Address {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = if let Some(path) = text.strip_prefix("unix:") {
            let path = path.strip_prefix("//").unwrap_or(path);
            (!path.is_empty()).then(|| Self::Unix(path.into()))
        } else {
            text.strip_prefix("http://")
                .and_then(|rest| rest.trim_end_matches('/').parse::<Authority>().ok())
                .filter(|authority| authority.port().is_some())
                .map(Self::Tcp)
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
        }
    }
}
