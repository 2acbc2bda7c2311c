//! Decides which of an entry's xattrs a layer keeps.
//!
//! It keeps only what Linux would let a process set on such a file. Overlayfs copies every xattr
//! when a file is first changed, so any other would make that file impossible to change.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use lamina_erofs::{Attributes, Content, Xattr};

use super::Kind;
use super::acl::Acl;
use super::pax::{Pax, XattrValue};
use crate::Error;
use crate::error::printable;
use crate::limits::Budget;

const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
const CAPABILITY: &[u8] = b"security.capability";

const NAME_LEN: Budget = Budget::new("xattr name length", Xattr::MAX_NAME_LEN as u64);
const VALUE_LEN: Budget = Budget::new("xattr value size", Xattr::MAX_VALUE_LEN as u64);

pub fn apply(
    pax: &Pax,
    kind: &Kind,
    attributes: &mut Attributes,
    mut budget: Budget,
    mut warn: impl FnMut(String),
) -> Result<(), Error> {
    let mut xattrs: BTreeMap<_, _> =
        pax.xattrs.iter().map(|(name, value)| decode(name, value)).collect::<Result<_, _>>()?;

    for (name, text) in [(ACCESS_ACL, pax.access_acl), (DEFAULT_ACL, pax.default_acl)] {
        let Some(text) = text.filter(|_| !xattrs.contains_key(name)) else { continue };
        let Some((acl, is_partial)) = Acl::from_text(text) else {
            warn("dropped an ACL that is invalid".into());
            continue;
        };
        // The rest stays: without it, the mask in the mode would pass for the group's rights.
        if is_partial {
            warn("dropped an ACL's rule for a name with no ID".into());
        }
        if name == ACCESS_ACL {
            attributes.permissions = attributes.permissions & !0o777 | acl.permissions();
        }
        if name == DEFAULT_ACL || acl.says_more_than_a_mode() {
            xattrs.insert(name.to_vec(), acl.to_xattr().into());
        }
    }

    // A layer that could set `trusted.*` could give orders to overlayfs.
    for (name, value) in xattrs.iter().filter(|(name, _)| !name.starts_with(b"trusted.")) {
        let objection = objection(name, value, kind);
        if objection.is_none() {
            NAME_LEN.check(name.len())?;
            VALUE_LEN.check(value.len())?;
            budget.spend((name.len() + value.len()) as u64)?;
        }
        match Xattr::new(name, value).filter(|_| objection.is_none()) {
            Some(xattr) => attributes.xattrs.set(xattr),
            None => {
                let why = objection.unwrap_or("its name is invalid");
                warn(format!("dropped the xattr {:?}: {why}", printable(name)));
            }
        }
    }
    Ok(())
}

/// Why Linux would refuse to set this xattr.
fn objection(name: &[u8], value: &[u8], kind: &Kind) -> Option<&'static str> {
    const WRONG_KIND: &str = "this kind of file cannot have it";
    match (name, kind) {
        (ACCESS_ACL, Kind::Special(Content::Symlink(_))) => Some(WRONG_KIND),
        (ACCESS_ACL, _) | (DEFAULT_ACL, Kind::Directory) => {
            Acl::from_xattr(value).is_none().then_some("it is not a valid ACL")
        }
        (DEFAULT_ACL, _) => Some(WRONG_KIND),
        // The fourth byte is the version, and each of the two in use has one size.
        (CAPABILITY, _)
            if !matches!((value.get(3), value.len()), (Some(2), 20) | (Some(3), 24)) =>
        {
            Some("it is not a valid set of capabilities")
        }
        (_, Kind::Special(_)) if name.starts_with(b"user.") => Some(WRONG_KIND),
        _ if name.starts_with(b"user.") || name.starts_with(b"security.") => None,
        _ => Some("Linux has no such namespace"),
    }
}

fn decode<'a>(name: &[u8], value: &XattrValue<'a>) -> Result<(Vec<u8>, Cow<'a, [u8]>), Error> {
    match *value {
        // GNU tar escapes these two, and Go and Python nothing.
        XattrValue::Raw(value) => Ok((unescape(name, |byte| b"%=".contains(&byte)), value.into())),
        XattrValue::Base64(text) => {
            let padding = text.iter().rev().take_while(|&&byte| byte == b'=').count();
            let value = STANDARD_NO_PAD.decode(&text[..text.len() - padding]).map_err(|_| {
                Error::malformed(format!("the xattr {:?} is not in base64", printable(name)))
            })?;
            Ok((unescape(name, |_| true), value.into()))
        }
    }
}

/// Replaces each `%XX` that stands for a byte which the writer escapes.
fn unescape(mut name: &[u8], is_escaped: impl Fn(u8) -> bool) -> Vec<u8> {
    let mut plain = Vec::with_capacity(name.len());
    while let [first, rest @ ..] = name {
        let hex = rest.get(..2).filter(|_| *first == b'%').and_then(|hex| str::from_utf8(hex).ok());
        let byte = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()).filter(|&b| is_escaped(b));
        plain.push(byte.unwrap_or(*first));
        name = if byte.is_some() { &rest[2..] } else { rest };
    }
    plain
}
