//! The host's own settings, which links depend on and never change.

use std::{fs, io};

use crate::{Error, nftables, subnet::TAP_PREFIX};

/// Fails if this host cannot route sandboxes, and else warns of what may still cut them off.
pub fn check_host() -> Result<Vec<String>, Error> {
    let dropping =
        nftables::dropping_forward_chains().map_err(Error::during("read the host's firewall"))?;
    if !forwards("ipv4")? {
        return Err(Error::NotForwarding);
    }
    // A packet must pass every table, so no rule of ours can overrule such a chain.
    let warning = |chain| {
        format!(
            "the host's chain `{chain}` drops forwarded packets by default; \
             sandboxes have no network unless it accepts those from and to {TAP_PREFIX}*"
        )
    };
    Ok(dropping.into_iter().map(warning).collect())
}

pub fn forwards(family: &str) -> Result<bool, Error> {
    match fs::read_to_string(format!("/proc/sys/net/{family}/conf/all/forwarding")) {
        Ok(setting) => Ok(setting.trim() != "0"),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(Error::during("read the forwarding setting")(error)),
    }
}
