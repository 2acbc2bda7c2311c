//! The records of a PAX extended header: `LENGTH KEY=VALUE\n`, where a value may hold any byte.

use std::collections::BTreeMap;

use lamina_erofs::Timestamp;

use crate::Error;
use crate::error::printable;

const NANOSECOND_DIGITS: usize = 9;

/// The records that bear on a layer.
#[derive(Default)]
pub struct Pax<'a> {
    pub path: Option<&'a [u8]>,
    pub link_path: Option<&'a [u8]>,
    pub size: Option<u64>,
    pub uid: Option<u64>,
    pub gid: Option<u64>,
    pub mtime: Option<Timestamp>,
    pub sparse: Sparse<'a>,
    /// By their names, still escaped.
    pub xattrs: BTreeMap<&'a [u8], XattrValue<'a>>,
    pub access_acl: Option<&'a [u8]>,
    pub default_acl: Option<&'a [u8]>,
}

/// GNU tar's records for a sparse file.
#[derive(Default)]
pub struct Sparse<'a> {
    pub major: Option<u64>,
    pub name: Option<&'a [u8]>,
    pub size: Option<u64>,
    /// Offsets and lengths by turns, in formats 0.0 and 0.1.
    pub map: Vec<u64>,
}

pub enum XattrValue<'a> {
    Raw(&'a [u8]),
    /// bsdtar's form.
    Base64(&'a [u8]),
}

impl<'a> Pax<'a> {
    pub fn parse(mut records: &'a [u8]) -> Result<Self, Error> {
        let mut pax = Self::default();
        while !records.is_empty() {
            let (key, value) =
                next_record(&mut records).ok_or_else(|| Error::malformed("bad PAX record"))?;
            pax.set(key, value).ok_or_else(|| {
                let (key, value) = (printable(key), printable(value));
                Error::malformed(format!("bad value {value:?} for the PAX record {key:?}"))
            })?;
        }
        Ok(pax)
    }

    fn set(&mut self, key: &'a [u8], value: &'a [u8]) -> Option<()> {
        // bsdtar writes each xattr in both forms, and only its own says how the name is escaped.
        if let Some(name) = key.strip_prefix(b"LIBARCHIVE.xattr.") {
            self.xattrs.insert(name, XattrValue::Base64(value));
        } else if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            self.xattrs.entry(name).or_insert(XattrValue::Raw(value));
        }
        match key {
            // An empty record leaves the header's own field in force.
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value),
            b"linkpath" => self.link_path = Some(value),
            b"size" => self.size = Some(decimal(value)?),
            b"uid" => self.uid = Some(id(value)?),
            b"gid" => self.gid = Some(id(value)?),
            b"mtime" => self.mtime = Some(timestamp(value)?),
            b"SCHILY.acl.access" => self.access_acl = Some(value),
            b"SCHILY.acl.default" => self.default_acl = Some(value),
            b"GNU.sparse.major" => self.sparse.major = Some(decimal(value)?),
            b"GNU.sparse.name" => self.sparse.name = Some(value),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse.size = Some(decimal(value)?),
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                for number in value.split(|&byte| byte == b',') {
                    self.sparse.map.push(decimal(number)?);
                }
            }
            _ => {}
        }
        Some(())
    }
}

fn next_record<'a>(records: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (digits, _) = split_once(records, b' ')?;
    let record = records.split_off(..usize::try_from(decimal(digits)?).ok()?)?;
    split_once(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let index = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..index], &bytes[index + 1..]))
}

pub fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// A Mac's `nobody` is -2.
fn id(text: &[u8]) -> Option<u64> {
    let signed = || str::from_utf8(text).ok()?.parse().ok().map(i32::cast_unsigned);
    decimal(text).or_else(|| signed().map(u64::from))
}

fn timestamp(text: &[u8]) -> Option<Timestamp> {
    // Python writes a time near 0 with an exponent.
    if text.contains(&b'e') {
        let seconds: f64 = str::from_utf8(text).ok()?.parse().ok()?;
        return timestamp(format!("{seconds:.NANOSECOND_DIGITS$}").as_bytes());
    }
    let (whole, fraction) = split_once(text, b'.').unwrap_or((text, b""));
    let seconds: i64 = str::from_utf8(whole).ok()?.parse().ok()?;
    if !fraction.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let digits = (0..NANOSECOND_DIGITS).map(|i| fraction.get(i).map_or(0, |digit| digit - b'0'));
    let nanoseconds = digits.fold(0, |sum, digit| sum * 10 + u32::from(digit));
    Some(if whole.starts_with(b"-") && nanoseconds > 0 {
        Timestamp { seconds: seconds.checked_sub(1)?, nanoseconds: 1_000_000_000 - nanoseconds }
    } else {
        Timestamp { seconds, nanoseconds }
    })
}
