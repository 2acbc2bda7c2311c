//! Keeps the services running, and breaks one thing after another.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

use super::{Dice, Ledger};
use crate::support::{Gate, Home, Running};

const BUILDERS: [&str; 2] = ["a", "b"];

pub struct Saboteur<'a> {
    home: &'a Home,
    store: &'a Gate,
    ledger: &'a Ledger,
    dice: Dice,
    host: Option<Running>,
    builders: [Option<Running>; 2],
}

impl<'a> Saboteur<'a> {
    pub fn start(home: &'a Home, store: &'a Gate, ledger: &'a Ledger, dice: Dice) -> Self {
        let builders = BUILDERS.map(|name| Some(home.builder(name).serve()));
        Self { home, store, ledger, dice, host: Some(home.host(&BUILDERS).serve()), builders }
    }

    pub fn services(&self) -> usize {
        1 + BUILDERS.len()
    }

    pub fn strike(&mut self, faults: u64) {
        let mut done = 0;
        while done < faults && !self.ledger.is_over() {
            self.pause(4000);
            if let Some(fault) = self.one_fault() {
                self.ledger.count(fault);
                done += 1;
            }
        }
    }

    /// `None` if there was nothing of the kind to kill.
    fn one_fault(&mut self) -> Option<&'static str> {
        Some(match self.dice.below(10) {
            0..=2 => {
                self.host = None;
                self.pause(300);
                self.host = Some(self.home.host(&BUILDERS).serve());
                "killed the host"
            }
            3 | 4 => {
                let which = self.dice.pick(vec![0, 1])?;
                self.builders[which] = None;
                self.pause(1500);
                self.builders[which] = Some(self.home.builder(BUILDERS[which]).serve());
                "killed a builder"
            }
            5 | 6 => {
                self.store.set_open(false);
                self.pause(2500);
                self.store.set_open(true);
                "cut the store off"
            }
            7 => self.kill("lamina-supervisor").map(|()| "killed a supervisor")?,
            8 => self.kill("qemu-system").map(|()| "killed a VMM")?,
            _ => self.kill("__fault-server").map(|()| "killed the fault server")?,
        })
    }

    fn kill(&mut self, program: &str) -> Option<()> {
        let mut processes = self.home.processes();
        processes.retain(|(_, line)| line.contains(program));
        let (pid, line) = self.dice.pick(processes)?;
        // A supervisor names its sandbox's folder, and a VMM runs in it.
        let folder = std::fs::read_link(format!("/proc/{pid}/cwd")).ok()?.display().to_string();
        if let Some(id) = [&line, &folder].iter().find_map(|text| text.split_once("/sandboxes/")) {
            *self.ledger.kills.lock().unwrap().entry(id.1.trim().into()).or_default() += 1;
            *self.ledger.last_kill.lock().unwrap() = Some(Instant::now());
        }
        kill_process(Pid::from_raw(pid)?, Signal::KILL).ok()
    }

    fn pause(&mut self, most_milliseconds: u64) {
        sleep(Duration::from_millis(self.dice.below(most_milliseconds)));
    }
}
