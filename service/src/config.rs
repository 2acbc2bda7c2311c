//! A service's settings: a TOML file, under overrides from the environment.

#[cfg(test)]
mod tests;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use toml::{Table, Value};

/// Settings that cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file cannot be read.
    #[error("cannot read {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    /// A line of the file is wrong.
    #[error("{}: {}", .0.display(), .1.to_string().trim_end())]
    File(PathBuf, Box<toml::de::Error>),
    /// An override is wrong, or a setting is given nowhere.
    #[error("in the settings (with overrides from {prefix}_*): {message}")]
    Merged {
        /// What the overriding variables start with.
        prefix: String,
        /// What is wrong, and with which key.
        message: String,
    },
}

/// Reads `file`, if there is one. `PREFIX_KEY` then overrides `key`, and `PREFIX_TABLE__KEY`
/// overrides `table.key`. An override is a TOML value, or else plain text.
pub fn load<T: DeserializeOwned>(file: Option<&Path>, prefix: &str) -> Result<T, Error> {
    let text =
        file.map(|path| fs::read_to_string(path).map_err(|error| Error::Read(path.into(), error)));
    let variables = std::env::vars_os().map(|(name, value)| {
        (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
    });
    parse(file.unwrap_or(Path::new("")), &text.transpose()?.unwrap_or_default(), prefix, variables)
}

fn parse<T: DeserializeOwned>(
    path: &Path,
    text: &str,
    prefix: &str,
    variables: impl IntoIterator<Item = (String, String)>,
) -> Result<T, Error> {
    let prefix = prefix.trim_end_matches('_');
    let in_file = |error| Error::File(path.into(), Box::new(error));
    let mut table: Table = text.parse().map_err(in_file)?;
    for (name, value) in variables {
        if let Some(key) = name.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('_')) {
            set(&mut table, &key.to_lowercase(), value.parse().unwrap_or(Value::String(value)));
        }
    }
    // A merged table has no line numbers, so the file is blamed if it fails alike by itself.
    table.try_into().map_err(|merged: toml::de::Error| match toml::from_str::<T>(text) {
        Err(alone) if !text.is_empty() && alone.message() == merged.message() => in_file(alone),
        _ => Error::Merged {
            prefix: prefix.into(),
            message: merged.to_string().trim_end().replace('\n', " "),
        },
    })
}

fn set(table: &mut Table, key: &str, value: Value) {
    let (key, value) = match key.split_once("__") {
        None => (key, value),
        Some((outer, rest)) => {
            let mut inner = table.get(outer).and_then(Value::as_table).cloned().unwrap_or_default();
            set(&mut inner, rest, value);
            (outer, Value::Table(inner))
        }
    };
    table.insert(key.into(), value);
}
