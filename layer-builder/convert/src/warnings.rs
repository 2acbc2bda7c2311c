use std::collections::BTreeMap;

use crate::error::printable;

const MAX_LINES: usize = 20;

/// What a conversion dropped. A Mac marks every file alike, so each message is given once.
#[derive(Default)]
pub struct Warnings {
    /// For each message, the first path that it applied to and how many did.
    seen: BTreeMap<String, (String, u64)>,
    unlisted: u64,
}

impl Warnings {
    pub fn add(&mut self, path: &[u8], message: String) {
        if let Some((_, count)) = self.seen.get_mut(&message) {
            *count += 1;
        } else if self.seen.len() < MAX_LINES {
            self.seen.insert(message, (printable(path), 1));
        } else {
            self.unlisted += 1;
        }
    }

    pub fn into_lines(self) -> Vec<String> {
        let lines = self.seen.into_iter().map(|(message, (path, count))| match count - 1 {
            0 => format!("{path:?}: {message}"),
            others => format!("{path:?} and {others} more: {message}"),
        });
        let rest = (self.unlisted > 0).then(|| format!("and {} more warnings", self.unlisted));
        lines.chain(rest).collect()
    }
}
