//! Where the addresses of a pool come from.

use std::{fmt, io, path::PathBuf, str::FromStr};

use http::uri::Authority;
use serde::Deserialize;

use crate::Address;

/// An [`Address`], `dns+https://NAME:PORT`, `dns+http://NAME:PORT` or `file:PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Source(Kind);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Kind {
    Fixed(Address),
    Dns { name: Authority, is_tls: bool },
    File(PathBuf),
}

/// Text that is no [`Source`].
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not an address: write https://HOST:PORT, http://HOST:PORT, unix:PATH, \
     dns+https://NAME:PORT, dns+http://NAME:PORT or file:PATH"
)]
pub struct InvalidSource(String);

impl Source {
    pub(super) async fn addresses(&self) -> io::Result<Vec<Address>> {
        match &self.0 {
            Kind::Fixed(address) => Ok(vec![address.clone()]),
            Kind::Dns { name, is_tls } => {
                let scheme = if *is_tls { Address::Tls } else { Address::Tcp };
                let found = tokio::net::lookup_host(name.as_str()).await?;
                found
                    .map(|it| it.to_string().parse().map(scheme).map_err(io::Error::other))
                    .collect()
            }
            Kind::File(path) => parse_list(&tokio::fs::read_to_string(path).await?),
        }
    }

    /// The name that its members' certificates are for, if not their own addresses.
    pub(super) fn server_name(&self) -> Option<&str> {
        if let Kind::Dns { name, .. } = &self.0 { Some(name.host()) } else { None }
    }
}

fn parse_list(text: &str) -> io::Result<Vec<Address>> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let entries = lines.map(|line| line.split('#').next().unwrap_or_default().trim());
    let parse = |(entry, number): (&str, u64)| {
        entry.parse().map_err(|error| io::Error::other(format!("line {number}: {error}")))
    };
    entries.zip(1..).filter(|(entry, _)| !entry.is_empty()).map(parse).collect()
}

impl FromStr for Source {
    type Err = InvalidSource;

    fn from_str(text: &str) -> Result<Self, InvalidSource> {
        let kind = match (text.strip_prefix("file:"), text.strip_prefix("dns+").map(str::parse)) {
            (Some(path), _) => {
                let path = path.strip_prefix("//").unwrap_or(path);
                (!path.is_empty()).then(|| Kind::File(path.into()))
            }
            (_, Some(Ok(Address::Tls(name)))) => Some(Kind::Dns { name, is_tls: true }),
            (_, Some(Ok(Address::Tcp(name)))) => Some(Kind::Dns { name, is_tls: false }),
            _ => text.parse().ok().map(Kind::Fixed),
        };
        kind.map(Self).ok_or_else(|| InvalidSource(text.into()))
    }
}

impl TryFrom<String> for Source {
    type Error = InvalidSource;

    fn try_from(text: String) -> Result<Self, InvalidSource> {
        text.parse()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Fixed(address) => address.fmt(f),
            Kind::Dns { name, .. } => name.fmt(f),
            Kind::File(path) => path.display().fmt(f),
        }
    }
}
