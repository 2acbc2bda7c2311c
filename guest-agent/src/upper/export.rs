//! Turns an overlay's upper into an OCI layer.

use std::{
    ffi::OsString,
    io::Write,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::Path,
};

use super::{injected, is_opaque};
use crate::{
    error::{Context, Error, Result},
    files::{self, Archive, Detail, Entry, Walk},
};

const WHITEOUT_PREFIX: &str = ".wh.";
const OPAQUE_MARKER: &str = ".wh..wh..opq";

pub fn write_layer(
    upper: &Path,
    in_a_lower: impl Fn(&Path) -> bool,
    out: impl Write,
) -> Result<()> {
    let mut archive = Archive::new(out, Detail::Full);
    // The injected folders above the current entry. They are written only if something in them is.
    let mut withheld: Vec<Entry> = Vec::new();

    for entry in Walk::new(upper.into(), ".".into()) {
        let entry = entry?;
        let name = entry.name.file_name().unwrap_or_default();
        withheld.retain(|folder| entry.source.starts_with(&folder.source));
        if files::is_unfinished(name) {
            continue;
        }
        if injected::is_untouched(&entry.source, &entry.metadata).at(&entry.name)? {
            withheld.extend(entry.metadata.is_dir().then_some(entry));
            continue;
        }
        if name.as_bytes().starts_with(WHITEOUT_PREFIX.as_bytes()) {
            let name = entry.name.display();
            return Err(Error::UnsuitableUpper(format!(
                "{name} cannot be in a layer, where its name means a deletion"
            )));
        }
        withheld.drain(..).try_for_each(|folder| archive.append(&folder))?;

        if entry.metadata.file_type().is_char_device() && entry.metadata.rdev() == 0 {
            let whiteout = OsString::from_iter([WHITEOUT_PREFIX.as_ref(), name]);
            archive.append_marker(&entry.name.with_file_name(whiteout))?;
            continue;
        }
        archive.append(&entry)?;
        // overlayfs also marks folders that hide nothing, just to speed its lookups up.
        if entry.metadata.is_dir()
            && is_opaque(&entry.source).at(&entry.name)?
            && in_a_lower(&entry.name)
        {
            archive.append_marker(&entry.name.join(OPAQUE_MARKER))?;
        }
    }
    archive.finish()
}
