//! Starting, feeding, signalling and ending a command, through the API.

use lamina_proto::{
    Reason,
    v1::{Command, Exit, ResizeTerminalRequest, TerminalSize},
};

use super::client::{Client, exited, is_sleeping, killed, program, sh};
use crate::support::{Home, Image, Layer, Server, Vmm, noise, on_both_vmms};

const SIGKILL: u32 = 9;
const SIGTERM: u32 = 15;
const SIGRTMAX: u32 = 64;

on_both_vmms!(async a_command_runs_as_it_was_asked_to);
async fn a_command_runs_as_it_was_asked_to(vmm: Vmm) {
    let home = Home::on(vmm);
    let server = Server::start(&home);
    let unrunnable = Layer::new()
        .file("bin/plain", "")
        .program("bin/orphan", "#!/bin/gone\n")
        .program("bin/garbage", "\0\0\0\0");
    let sandbox = home.create(&[], &home.layout(&Image::busybox().layer(unrunnable)).name());
    let client = Client::new(&server, &sandbox);

    check_streams(&client).await;
    check_statuses(&client).await;
    check_settings(&client).await;
    check_refusals(&client).await;
    check_terminal(&client).await;
    check_signals(&client).await;
    check_timeout(&client).await;
    check_background_children(&client).await;
}

async fn check_streams(client: &Client) {
    let data = noise(1, 1 << 20);
    let script = "read line; echo \"got $line\" >&2; echo ready; cat > /tmp/in; cat /tmp/in";
    let mut call = client.exec(Command { stdin: true, ..sh(script) }).await.unwrap();
    call.write("one\n").await;
    call.wait_for("ready").await;
    call.write(data.clone()).await;
    call.close_stdin().await;
    let transcript = call.finish().await;
    assert_eq!((transcript.exit, &transcript.stderr[..]), (exited(0), &b"got one\n"[..]));
    assert!(transcript.stdout == [b"ready\n", &data[..]].concat());

    assert_eq!(client.run(sh("wc -c")).await.ok(), "0\n");

    // Input that is never read holds neither the output nor the exit back.
    let call =
        client.exec(Command { stdin: true, ..sh("head -c 1 >/dev/null; exit 3") }).await.unwrap();
    call.write(data).await;
    assert_eq!(call.finish().await.exit, exited(3));
}

async fn check_statuses(client: &Client) {
    for code in [0, 1, 127, 137, 255] {
        assert_eq!(client.run(sh(&format!("exit {code}"))).await.exit, exited(code));
    }
    for signal in [SIGKILL, 11, 13] {
        assert_eq!(client.run(sh(&format!("kill -{signal} $$"))).await.exit, Some(killed(signal)));
    }
    let call = client.exec(sh("echo $$")).await.unwrap();
    let pid = call.process.pid;
    assert_eq!(call.finish().await.ok(), format!("{pid}\n"));
}

async fn check_settings(client: &Client) {
    let command = Command {
        user: "app".into(),
        working_dir: "/made/for me".into(),
        env: [("TEXT".into(), "a b\n$HOME=`c`".into())].into(),
        ..sh("id; pwd; echo \"$HOME $TEXT\" > /dev/stdout; touch /bin/x 2>/dev/null || echo denied")
    };
    assert_eq!(
        client.run(command).await.ok(),
        "uid=1000(app) gid=1000(app) groups=1000(app)\n/made/for me\n/tmp a b\n$HOME=`c`\ndenied\n"
    );
    assert_eq!(client.run(program(&["printf", "[%s]", "", "*", "a b"])).await.ok(), "[][*][a b]");

    // A command gets nothing of the agent's, or of the command before it.
    let inherited = client.run(program(&["grep", "^Sig[BI]", "/proc/self/status"])).await.ok();
    assert_eq!(inherited, format!("SigBlk:\t{0:016}\nSigIgn:\t{0:016}\n", 0));
    let rest = client.run(sh("ls /proc/$$/fd; pwd; echo $TEXT$LAMINA_CHANNEL$TERM.")).await.ok();
    assert_eq!(rest, "0\n1\n2\n/\n.\n");
}

async fn check_refusals(client: &Client) {
    let cases = [
        (program(&["absent"]), Reason::CommandNotFound, "absent"),
        (program(&["/bin/sh/below"]), Reason::CommandNotFound, "/bin/sh/below"),
        (program(&["plain"]), Reason::CommandNotExecutable, "Permission denied"),
        (program(&["/etc"]), Reason::CommandNotExecutable, "/etc"),
        (program(&["orphan"]), Reason::CommandNotExecutable, "interpreter"),
        (program(&["garbage"]), Reason::CommandNotExecutable, "Exec format error"),
        (program(&[]), Reason::InvalidRequest, "no command"),
        (Command { user: "nobody".into(), ..sh("") }, Reason::UserNotFound, "nobody"),
        (Command { user: "app:none".into(), ..sh("") }, Reason::UserNotFound, "none"),
        (
            Command { working_dir: "/bin/plain".into(), ..sh("") },
            Reason::FileConflict,
            "/bin/plain",
        ),
    ];
    for (command, reason, said) in cases {
        let status = client.exec(command).await.map(drop).unwrap_err();
        assert_eq!((Reason::of(&status), status.code()), (Some(reason), reason.code()), "{status}");
        assert!(status.message().contains(said), "{status}");
    }
}

async fn check_terminal(client: &Client) {
    let script = "trap 'stty size; resized=1' WINCH; stty -echo; stty size; echo $TERM >&2; \
                  until [ $resized ]; do sleep 0.1; done; wc -c < /dev/tty";
    let terminal = Some(TerminalSize { rows: 11, columns: 77 });
    let command = Command { terminal, stdin: true, user: "app".into(), ..sh(script) };
    let mut call = client.exec(command).await.unwrap();
    call.wait_for("xterm").await;
    let resize = ResizeTerminalRequest {
        sandbox: client.sandbox.clone(),
        process_id: call.process.id,
        size: Some(TerminalSize { rows: 50, columns: 132 }),
    };
    client.service().resize_terminal(resize.clone()).await.unwrap();
    call.wait_for("50 132").await;
    call.write("no newline").await;
    call.close_stdin().await;
    assert_eq!(call.finish().await.ok(), "11 77\r\nxterm\r\n50 132\r\n10\r\n");

    let process_id = client.start(program(&["sleep", "1000"])).await;
    let refused =
        client.service().resize_terminal(ResizeTerminalRequest { process_id, ..resize }).await;
    assert_eq!(Reason::of(&refused.unwrap_err()), Some(Reason::InvalidRequest));
    client.signal(process_id, SIGKILL, false).await.unwrap();
}

async fn check_signals(client: &Client) {
    let parent = |child| sh(&format!("setsid sleep {child} >/dev/null 2>&1 & wait"));
    let alone = client.exec(parent(2001)).await.unwrap();
    let tree = client.exec(parent(2002)).await.unwrap();
    client.until(&[2001, 2002].map(is_sleeping).join(" && ")).await;

    let id = alone.process.id;
    let reason =
        async |id, signal| Reason::of(&client.signal(id, signal, false).await.unwrap_err());
    assert_eq!(reason(id, SIGRTMAX + 1).await, Some(Reason::InvalidRequest));
    client.signal(id, SIGRTMAX, false).await.unwrap();
    client.signal(tree.process.id, SIGTERM, true).await.unwrap();
    assert_eq!(alone.finish().await.exit, Some(killed(SIGRTMAX)));
    assert_eq!(tree.finish().await.exit, Some(killed(SIGTERM)));
    client.until(&format!("! {}", is_sleeping(2002))).await;
    client.run(sh(&is_sleeping(2001))).await.ok();

    assert_eq!(reason(id, SIGTERM).await, Some(Reason::ProcessExited));
    assert_eq!(reason(u64::MAX, SIGTERM).await, Some(Reason::ProcessNotFound));
}

async fn check_timeout(client: &Client) {
    let within = |seconds, script| Command {
        timeout: Some(prost_types::Duration { seconds, nanos: 0 }),
        ..sh(script)
    };
    let script = "trap '' TERM HUP; (setsid sleep 3001 &); sleep 3001";
    assert_eq!(
        client.run(within(3, script)).await.exit,
        Some(Exit { timed_out: true, ..killed(SIGKILL) })
    );
    client.until(&format!("! {}", is_sleeping(3001))).await;

    // What a command leaves behind is still its own.
    client.run(within(3, "sleep 3002 >&- 2>&- &")).await.ok();
    let parent = client.exec(within(1000, "sleep 3003 >&- 2>&- & exit 4")).await.unwrap();
    let id = parent.process.id;
    assert_eq!(parent.finish().await.exit, exited(4));
    client.until(&format!("! {} && {}", is_sleeping(3002), is_sleeping(3003))).await;
    client.signal(id, SIGKILL, true).await.unwrap();
    client.until(&format!("! {}", is_sleeping(3003))).await;
}

/// One that keeps the command's output open neither delays the exit for ever nor dies of it.
async fn check_background_children(client: &Client) {
    let child =
        "until [ -e /tmp/go ]; do sleep 0.1; done; head -c 1000000 /dev/zero && touch /tmp/done";
    assert_eq!(client.run(sh(&format!("({child}) & echo started"))).await.ok(), "started\n");
    client.until("touch /tmp/go; [ -e /tmp/done ]").await;
    // Its parent is long gone, so only init can have reaped it.
    client.until("! grep -q '^State:.Z' /proc/[0-9]*/status").await;
}
