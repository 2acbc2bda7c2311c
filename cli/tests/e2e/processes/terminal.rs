//! A real terminal for the CLI to run on.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::OwnedFd,
    process::{Child, Command},
};

use rustix::{
    pty::{self, OpenptFlags},
    termios::{self, Winsize},
};

use crate::support::eventually;

pub struct Terminal {
    master: File,
    slave: OwnedFd,
    /// What has been shown since the last text that was waited for.
    screen: String,
}

impl Terminal {
    pub fn new(rows: u16, columns: u16) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        let terminal = Self { master: master.into(), slave, screen: String::new() };
        terminal.resize(rows, columns);
        terminal
    }

    pub fn spawn(&self, mut command: Command) -> Child {
        let end = || self.slave.try_clone().unwrap();
        command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap()
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        termios::tcsetwinsize(&self.master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
    }

    pub fn settings(&self) -> String {
        format!("{:?}", termios::tcgetattr(&self.slave).unwrap())
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        eventually(&format!("the terminal shows {text:?}"), || {
            // This reads until it would block.
            self.master.read_to_string(&mut self.screen).unwrap_err();
            self.screen.contains(text)
        });
        self.screen = self.screen.split_once(text).unwrap().1.into();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the terminal shows:\n{}", self.screen);
        }
    }
}
