//! Everyday work in a real distribution.

use super::terminal::Terminal;
use crate::support::{Home, REFERENCE, Sandbox, eventually};

const BUILD: &str = r#"
    set -e
    git init -q /srv/origin && cd /srv/origin
    echo 'int twice(int n) { return 2 * n; }' > twice.c
    printf '#include <stdio.h>\nint twice(int);\nint main(void) { printf("%%d", twice(21)); }' > main.c
    git add . && git -c user.name=test -c user.email=test@example.com commit -qm start
    git clone -q file:///srv/origin /srv/copy && cd /srv/copy
    git fsck --strict && gcc -O1 -o answer *.c && ./answer
"#;

/// A pool needs semaphores in /dev/shm, and a manager needs Unix sockets.
const MULTIPROCESSING: &str = "
import multiprocessing as mp
from multiprocessing.shared_memory import SharedMemory

def poke(name, results):
    memory = SharedMemory(name)
    memory.buf[0] = 7
    results.append('poked')

with mp.Pool(3) as pool, mp.Manager() as manager:
    memory, results = SharedMemory(create=True, size=1), manager.list()
    child = mp.Process(target=poke, args=(memory.name, results))
    child.start()
    child.join()
    print(sum(pool.map(abs, range(-100, 0))), memory.buf[0], results[0])
    memory.unlink()
";

#[test]
fn git_gcc_python_and_an_interactive_shell_work() {
    let home = Home::new().with_reference();
    let sandbox = home.create(&["--cpus", "2"], REFERENCE);
    assert_eq!(sandbox.sh(BUILD), "42");
    let python = sandbox.command("exec", &["-u", "nobody", "--", "python3", "-c", MULTIPROCESSING]);
    assert_eq!(python.ok(), "5050 7 poked");
    check_an_interactive_shell(&sandbox);
}

fn check_an_interactive_shell(sandbox: &Sandbox<'_>) {
    let mut terminal = Terminal::new(30, 100);
    let cooked = terminal.settings();
    // Only a controlling terminal sends SIGWINCH.
    let exec =
        [env!("CARGO_BIN_EXE_lamina"), "sandbox", "exec", "-it", "-e", "PS1=ready> ", &sandbox.id];
    let command = sandbox
        .home
        .program("setsid", &["--ctty", "--wait"])
        .args(&exec)
        .args(&["--", "bash", "--norc"]);
    let mut cli = terminal.spawn(command.into_command());

    terminal.wait_for("ready> ");
    assert_ne!(terminal.settings(), cooked);
    // One job, so that Ctrl-C cannot arrive while bash is handing the terminal from one to the next.
    terminal.press("sh -c 'while sleep 0.2; do stty size; done'\r");
    terminal.wait_for("30 100");
    terminal.resize(45, 150);
    terminal.wait_for("45 150");
    terminal.press("\x03");
    terminal.wait_for("ready> ");

    // Job control: Ctrl-Z stops the job, and Ctrl-C ends the job alone.
    terminal.press("sh -c 'echo job $((1 + 1)); exec sleep 1000'\r");
    terminal.wait_for("job 2");
    terminal.press("\x1a");
    terminal.wait_for("Stopped");
    terminal.press("fg\r");
    eventually("the job goes on", || {
        sandbox.sh("grep -hs '(sleep)' /proc/[0-9]*/stat; true").contains(") S ")
    });
    terminal.press("\x03");
    terminal.wait_for("^C");
    terminal.wait_for("ready> ");
    terminal.press("exit $(($? - 100))\r");

    eventually("the CLI ends", || cli.try_wait().unwrap().is_some());
    assert_eq!(cli.wait().unwrap().code(), Some(30));
    assert_eq!(terminal.settings(), cooked);
}
