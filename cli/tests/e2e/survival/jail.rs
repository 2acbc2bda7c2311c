//! What holds a VMM in, and what a guest can do to its supervisor.

use std::{fs, path::Path};

use crate::support::{
    Home, Program, REFERENCE, Sandbox, Vmm, eventually, files_under, on_both_vmms,
};

fn about_vmm(sandbox: &Sandbox<'_>, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{}/{file}", sandbox.inspect()["vmm_pid"])).unwrap();
    String::from_utf8_lossy(&bytes).into()
}

fn status(sandbox: &Sandbox<'_>, key: &str) -> String {
    let status = about_vmm(sandbox, "status");
    status
        .lines()
        .find_map(|line| line.strip_prefix(key))
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .into()
}

on_both_vmms!(root each_vmm_is_a_user_that_reaches_only_its_own_as_root);
fn each_vmm_is_a_user_that_reaches_only_its_own_as_root(vmm: Vmm) {
    let home = Home::on(vmm).env("AWS_SECRET_ACCESS_KEY", "hunter2");
    // Nothing may rest on the operator's having made the home private.
    for folder in ["cache", "sandboxes"] {
        fs::create_dir_all(home.path().join(folder)).unwrap();
    }
    let image = home.busybox();
    let [first, second] = [(); 2].map(|()| home.create(&["--upper", "disk"], &image));
    first.sh("echo logged");
    let users = [&first, &second].map(|sandbox| status(sandbox, "Uid:"));
    assert!(users[0] != users[1] && !users.contains(&"0".into()), "{users:?}");
    assert_eq!(status(&first, "CapPrm:"), "0000000000000000");
    assert_eq!(status(&first, "NoNewPrivs:"), "1");
    assert!(!about_vmm(&first, "environ").contains("hunter2"));
    let is_filtered = |(pid, _): &(i32, String)| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("Uid:\t{}", users[0])) && status.contains("Seccomp:\t2")
    };
    assert!(home.processes().iter().any(is_filtered));

    let folder = home.path().join("sandboxes").join(&first.id);
    let may = |test: &str, path: &Path| {
        Program::new("setpriv", &["--reuid", &users[0], "--regid", &users[0], "--clear-groups"])
            .args(&["/bin/busybox", "test", test, path.to_str().unwrap()])
            .with(|command| command.current_dir(&folder))
            .output()
            .status
            == 0
    };
    assert!(may("-w", "upper.ext4".as_ref()));
    let others_disk = format!("../{}/upper.ext4", second.id);
    for near in ["control.sock", "processes/1.log", &others_disk] {
        assert!(folder.join(near).exists() && !may("-r", near.as_ref()), "{near}");
    }
    for file in files_under(home.path()) {
        assert!(!may("-r", &file), "{}", file.display());
    }
}

#[test]
#[ignore = "needs root"]
fn a_jail_that_cannot_be_built_is_an_error_as_root() {
    let home = Home::new().env("LAMINA_HOST_JAIL__CGROUPS", "true");
    let not_a_cgroup = home.scratch("cgroup");
    let home = home.env("LAMINA_HOST_JAIL__CGROUP_PARENT", &not_a_cgroup);
    home.run(&[], &home.busybox(), "true").fails(125, "HOST_UNSUPPORTED").expect(125, "cgroup v2");
    assert!(!not_a_cgroup.exists());
    home.assert_nothing_left();
}

mod a_vm_has_a_cgroup_with_limits_until_it_ends_as_root {
    use super::*;

    #[test]
    #[ignore = "needs crosvm and cgroup v2; run `make test-crosvm`"]
    fn crosvm() {
        let home = Home::on(Vmm::Crosvm)
            .env("LAMINA_HOST_JAIL__CGROUPS", "true")
            .env("LAMINA_HOST_JAIL__DISK_IOPS", "4321");
        let volume = format!("{}:/v", home.layout(&Default::default()).path.display());
        let sandbox = home.create(&["-m", "128m", "-v", &volume], &home.busybox());
        let cgroup_now = || {
            Path::new("/sys/fs/cgroup")
                .join(about_vmm(&sandbox, "cgroup").trim().strip_prefix("0::/").unwrap())
        };
        let cgroup = cgroup_now();
        let read = |name| fs::read_to_string(cgroup.join(name)).unwrap().trim().to_owned();
        assert_eq!(read("cpu.max"), "200000 100000");
        assert!((640 << 20..660 << 20).contains(&read("memory.max").parse::<u64>().unwrap()));
        assert!(read("io.max").ends_with("riops=4321 wiops=4321"));
        for (pid, line) in home.processes() {
            let is_member = read("cgroup.procs").lines().any(|member| member == pid.to_string());
            assert_eq!(is_member, !line.starts_with("lamina-supervisor"), "{line}");
        }

        sandbox.restart();
        assert!(!cgroup.exists());
        let orphaned = cgroup_now();
        sandbox.kill_supervisor();
        sandbox.stop_cause();
        eventually("the cgroup is swept", || {
            home.lamina(&["sandbox", "ls"]).ok();
            !orphaned.exists()
        });
    }
}

/// Takes the agent's end of the channel, and writes to it and to the console without end.
const FLOOD: &str = "
import ctypes, os
agent, syscall = os.pidfd_open(1), ctypes.CDLL(None).syscall
def stolen(device):
    fd = next(fd for fd in os.listdir('/proc/1/fd') if device in os.readlink(f'/proc/1/fd/{fd}'))
    return syscall(438, agent, int(fd), 0)
console, channel = stolen('console'), stolen('vport')
os.write(console, b'\\x1b[2J' * 50000)
while True:
    try:
        os.write(channel, b'\\xff' * 65536)
    except BlockingIOError:
        pass
";

#[test]
fn a_guest_that_garbles_its_channel_harms_only_itself() {
    let home = Home::new().with_reference();
    let _server = crate::support::Server::start(&home);
    let [vandal, neighbour] = [(); 2].map(|()| home.create(&[], REFERENCE));
    vandal.command("exec", &["--", "python3", "-c", FLOOD]).fails(137, "the sandbox stopped");
    let cause = vandal.stop_cause();
    assert_eq!(cause["kind"], "crashed");
    let tail = cause["console_tail"].as_str().unwrap();
    assert!(tail.contains("[2J") && !tail.contains('\u{1b}') && tail.len() <= 2048, "{cause}");
    assert_eq!(neighbour.sh("echo unharmed"), "unharmed");
}
