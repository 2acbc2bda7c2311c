//! Visits a tree in order of name, each folder before what it holds. Links are not followed.

use std::{
    ffi::OsString,
    fs::{self, Metadata},
    io,
    path::{Path, PathBuf},
};

use crate::{
    error::{Context, Result},
    sys::if_present,
};

pub struct Entry {
    /// Where it is.
    pub source: PathBuf,
    /// What an archive calls it.
    pub name: PathBuf,
    pub metadata: Metadata,
}

/// The sources and names still to visit, the next one last.
pub struct Walk(Vec<(PathBuf, PathBuf)>);

impl Walk {
    /// If `name` is ".", it is no part of the names below it.
    pub fn new(source: PathBuf, name: PathBuf) -> Self {
        Self(vec![(source, name)])
    }

    fn visit(&mut self, source: &Path, name: &Path) -> io::Result<Metadata> {
        let metadata = fs::symlink_metadata(source)?;
        if metadata.is_dir() {
            let mut children = names_in(source)?.collect::<io::Result<Vec<_>>>()?;
            children.sort_unstable();
            let parent = name.strip_prefix(".").unwrap_or(name);
            self.0.extend(
                children.iter().rev().map(|child| (source.join(child), parent.join(child))),
            );
        }
        Ok(metadata)
    }
}

impl Iterator for Walk {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (source, name) = self.0.pop()?;
            // What was removed since its folder was listed is left out.
            if let Some(metadata) = if_present(self.visit(&source, &name)).at(&source).transpose() {
                return Some(metadata.map(|metadata| Entry { source, name, metadata }));
            }
        }
    }
}

pub fn names_in(folder: &Path) -> io::Result<impl Iterator<Item = io::Result<OsString>> + use<>> {
    Ok(fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())))
}
