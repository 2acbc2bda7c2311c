//! A guest hashes its tree while things go wrong. It gets the right hash, or its sandbox fails.

use std::{thread, time::Duration};

use rustix::process::{Pid, Signal, kill_process};

use super::*;
use crate::support::{Gate, Program, S3, Sandbox, Vmm, eventually, on_both_vmms};

/// Waits for a fault server other than `last`, and kills it.
fn kill_server(home: &Home, last: Option<i32>) -> i32 {
    let mut found = None;
    eventually("a fault server runs", || {
        let mut processes = home.processes().into_iter();
        found = processes.find(|(pid, line)| line.contains("__fault-server") && Some(*pid) != last);
        found.is_some()
    });
    let (pid, _) = found.unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    pid
}

fn behind_a_gate(s3: &S3) -> (Home, Gate) {
    let gate = Gate::to(&s3.address);
    let home = without_fill(S3::use_at(&gate.address, Home::new()));
    publish(&home);
    (home, gate)
}

fn no_read_fails_while_the_fault_server_is_killed(vmm: Vmm) {
    let home = cold(Home::on(vmm));
    let sandbox = home.create(LAZY, NAME);
    let hashing = sandbox.exec(&[], HASH_TREE).spawn();
    // Each kill comes just as the guest has got further, which is when requests are open.
    let (mut last, mut present, mut kills) = (None, cached(&home)["present_bytes"].clone(), 0);
    eventually("the guest has hashed its tree", || {
        let blob = cached(&home);
        let now = blob["present_bytes"].clone();
        // A whole blob needs no server.
        if now != present && now != blob["size_bytes"] {
            (last, present, kills) = (Some(kill_server(&home, last)), now, kills + 1);
        }
        !hashing.stdout().is_empty() || !hashing.stderr().is_empty()
    });
    assert_eq!(hashing.wait().expect(0, "").stdout.trim(), tree_hash());
    assert!(kills > 0);
    sandbox.command("rm", &["-f"]).ok();
    home.assert_nothing_left();
}
on_both_vmms!(no_read_fails_while_the_fault_server_is_killed);

#[test]
fn an_upgrade_takes_effect_when_the_fault_server_is_killed() {
    let home = cold(Home::new());
    let (binary, source) = (home.scratch("lamina"), env!("CARGO_BIN_EXE_lamina"));
    let install = || Program::new("install", &[source, binary.to_str().unwrap()]).ok();
    install();
    let id = home.program(&binary, &["sandbox", "create", "--fetch", "lazy", NAME]).ok();
    install();

    let old = kill_server(&home, None);
    assert_eq!(Sandbox { home: &home, id }.sh(HASH_TREE), tree_hash());
    let new =
        home.processes().into_iter().find(|(_, line)| line.contains("__fault-server")).unwrap().0;
    assert!(new != old && fs::read_link(format!("/proc/{new}/exe")).unwrap() == binary);
}

#[test]
fn a_guest_waits_out_an_outage_during_which_the_fault_server_is_killed() {
    let s3 = S3::start();
    let (home, gate) = behind_a_gate(&s3);
    let sandbox = home.create(LAZY, NAME);
    sandbox.sh("echo | cat | sha256sum | cut -c1");
    gate.set_open(false);
    let hashing = sandbox.exec(&[], HASH_TREE).spawn();
    let mut last = None;
    for _ in 0..3 {
        thread::sleep(Duration::from_secs(2));
        last = Some(kill_server(&home, last));
    }
    assert_eq!(hashing.stdout() + &hashing.stderr(), "");
    gate.set_open(true);
    assert_eq!(hashing.wait().expect(0, "").stdout.trim(), tree_hash());
}

#[test]
fn a_long_outage_fails_the_sandbox_that_reads_and_no_other() {
    let s3 = S3::start();
    let (home, gate) = behind_a_gate(&s3);
    let home = home.env("LAMINA_HOST_CACHE__OUTAGE_TIMEOUT", "10s");
    let (reader, idler) = (home.create(LAZY, NAME), home.create(LAZY, NAME));
    gate.set_open(false);
    assert_eq!(reader.exec(&[], HASH_TREE).fails(125, S3::STORE).stdout, "");
    let cause = reader.stop_cause();
    assert_eq!(cause["kind"], "store_failed");
    assert!(cause["message"].as_str().unwrap().contains(S3::STORE), "{cause}");

    gate.set_open(true);
    assert_eq!(idler.sh(HASH_TREE), tree_hash());
}

#[test]
fn an_outage_during_a_boot_is_blamed_on_the_store_and_a_short_one_is_waited_out() {
    let s3 = S3::start();
    let (home, gate) = behind_a_gate(&s3);
    let wait = r#"touch "$scratch/waiting"; until rm "$scratch/go"; do sleep 0.1; done"#;
    let home = home.wrap(Vmm::Qemu, &format!(r#"{wait} 2>/dev/null; exec "$real" "$@""#));
    let home = home.env("LAMINA_HOST_JAIL__USERS", "false");
    let boot_in_an_outage = |outage_timeout, boot_timeout| {
        let run = home.run(LAZY, NAME, HASH_TREE).env("LAMINA_HOST_BOOT_TIMEOUT", boot_timeout);
        let run = run.env("LAMINA_HOST_CACHE__OUTAGE_TIMEOUT", outage_timeout).spawn();
        eventually("the VMM is due", || fs::remove_file(home.scratch("waiting")).is_ok());
        gate.set_open(false);
        let callers = gate.callers();
        fs::write(home.scratch("go"), "").unwrap();
        eventually("the store is missed", || gate.callers() > callers);
        run
    };

    boot_in_an_outage("5s", "5m").wait().expect(125, "STORE_UNAVAILABLE").expect(125, S3::STORE);
    home.assert_nothing_left();

    gate.set_open(true);
    let run = boot_in_an_outage("5m", "1s");
    thread::sleep(Duration::from_secs(2));
    assert_eq!(home.lamina(&["sandbox", "ls", "--json"]).json()[0]["state"], "starting");
    gate.set_open(true);
    assert_eq!(run.wait().expect(0, "").stdout.trim(), tree_hash());
}

fn a_damaged_chunk_fails_the_run_and_is_named(vmm: Vmm) {
    let home = cold(Home::on(vmm));
    let (id, file) = middle_chunk(&home);
    flip_a_bit(&file);
    for mode in ["lazy", "eager"] {
        let run = home.run(&["--fetch", mode], NAME, HASH_TREE);
        assert_eq!(run.fails(125, &format!("chunk {id} in the store is damaged")).stdout, "");
        home.assert_nothing_left();
    }
}
on_both_vmms!(a_damaged_chunk_fails_the_run_and_is_named);
