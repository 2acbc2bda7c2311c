//! The user's terminal.

use std::io::{self, IsTerminal};

use lamina_proto::v1::TerminalSize;
use rustix::{
    stdio::{stderr, stdin, stdout},
    termios::{self, OptionalActions, Termios},
};

pub const DEFAULT_SIZE: TerminalSize = TerminalSize { rows: 24, columns: 80 };

pub fn size() -> Option<TerminalSize> {
    let size = [stdout(), stdin(), stderr()]
        .into_iter()
        .find_map(|stream| termios::tcgetwinsize(stream).ok())?;
    (size.ws_row > 0 && size.ws_col > 0)
        .then_some(TerminalSize { rows: size.ws_row.into(), columns: size.ws_col.into() })
}

/// Passes every key on as it is typed, Ctrl-C included, until it is dropped.
pub struct RawMode(Termios);

impl RawMode {
    /// Does nothing unless standard input is a terminal.
    pub fn enter() -> io::Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let original = termios::tcgetattr(stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Some(Self(original)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only once the terminal has hung up.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
