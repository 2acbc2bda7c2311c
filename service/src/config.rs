//! A service's settings: a TOML file, under overrides from the environment.

mod fields;
#[cfg(test)]
mod tests;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use toml::{
    Table, Value,
    de::{DeTable, Deserializer},
};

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

/// Keys that several parts of a program take their share of.
///
/// `serde(flatten)` would do that too, but loses line numbers and cannot refuse unknown keys.
pub struct Settings {
    path: PathBuf,
    text: String,
    prefix: String,
    untaken: Table,
}

impl Settings {
    /// Reads `file`, if there is one. `PREFIX_KEY` then overrides `key`, and `PREFIX_TABLE__KEY`
    /// overrides `table.key`. An override is a TOML value, or else plain text.
    pub fn load(file: Option<&Path>, prefix: &str) -> Result<Self, Error> {
        let read =
            |path: &Path| fs::read_to_string(path).map_err(|it| Error::Read(path.into(), it));
        let text = file.map(read).transpose()?.unwrap_or_default();
        let variables = std::env::vars_os().map(|(name, value)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
        });
        Self::parse(file.unwrap_or(Path::new("")), text, prefix, variables)
    }

    fn parse(
        path: &Path,
        text: String,
        prefix: &str,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, Error> {
        let mut untaken =
            text.parse().map_err(|error| Error::File(path.into(), Box::new(error)))?;
        for (name, value) in variables {
            if let Some(key) = name.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('_')) {
                let value = value.parse().unwrap_or(Value::String(value));
                overlay(&mut untaken, nested(&key.to_lowercase(), value));
            }
        }
        Ok(Self { path: path.into(), text, prefix: prefix.into(), untaken })
    }

    /// Fills in what neither the file nor the environment has set.
    #[must_use]
    pub fn with_defaults(self, mut defaults: Table) -> Self {
        overlay(&mut defaults, self.untaken);
        Self { untaken: defaults, ..self }
    }

    /// Takes the keys that are fields of the struct `T`.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let fields = fields::of::<T>().iter();
        let table = fields.filter_map(|&field| self.untaken.remove_entry(field)).collect();
        self.convert(&table)
    }

    /// Takes all the keys that are left. `T` should deny unknown fields.
    pub fn finish<T: DeserializeOwned>(self) -> Result<T, Error> {
        self.convert(&self.untaken)
    }

    /// A merged table has no line numbers, so the file is blamed if it fails alike by itself.
    fn convert<T: DeserializeOwned>(&self, table: &Table) -> Result<T, Error> {
        let merged = match T::deserialize(table.clone()) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let alone = DeTable::parse(&self.text).and_then(|mut file| {
            let entries = std::mem::take(file.get_mut()).into_iter();
            *file.get_mut() =
                entries.filter(|(key, _)| table.contains_key(&**key.get_ref())).collect();
            T::deserialize(Deserializer::from(file))
        });
        let is_missing = merged.message().starts_with("missing field");
        Err(match alone {
            Err(mut alone) if !is_missing && alone.message() == merged.message() => {
                alone.set_input(Some(&self.text));
                Error::File(self.path.clone(), Box::new(alone))
            }
            _ => Error::Merged {
                prefix: self.prefix.clone(),
                message: merged.to_string().trim_end().replace('\n', " "),
            },
        })
    }
}

fn nested(key: &str, value: Value) -> Table {
    Table::from_iter([match key.split_once("__") {
        Some((outer, rest)) => (outer.into(), nested(rest, value).into()),
        None => (key.into(), value),
    }])
}

fn overlay(base: &mut Table, top: Table) {
    for (key, value) in top {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(top)) => overlay(base, top),
            (_, value) => _ = base.insert(key, value),
        }
    }
}
