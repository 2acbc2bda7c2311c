//! Ports that lead into a guest whose network is off.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use futures::{TryStreamExt, stream};
use lamina_proto::{
    Reason,
    v1::{
        ForwardPortRequest,
        forward_port_request::{Part, Target},
    },
};
use tonic::Status;

use crate::support::{
    DEADLINE, Home, REFERENCE, Sandbox, Server, Vmm, eventually, noise, on_both_vmms,
};

/// Answers nobody until 100 clients are connected, and then sends each its own bytes reversed.
const MIRROR: &str = r#"python3 -c '
import socket
server = socket.create_server(("127.0.0.1", 7000), backlog=128)
print("ready", flush=True)
for client, _ in [server.accept() for _ in range(100)]:
    client.sendall(client.makefile("rb").read()[::-1])
    client.close()
'"#;

/// A sandbox with a server on port 7000 that counts the bytes of each connection.
fn counting<'a>(home: &'a Home, flags: &[&str]) -> Sandbox<'a> {
    let sandbox = home.create(flags, &home.busybox());
    sandbox.exec(&["-d"], "exec nc -ll -p 7000 -e wc -c").ok();
    eventually("it listens", || sandbox.sh("netstat -ltn").contains(":7000"));
    sandbox
}

fn published(sandbox: &Sandbox<'_>) -> String {
    format!("127.0.0.1:{}", sandbox.inspect()["ports"][0]["host_port"])
}

fn exchange(address: &str, request: &[u8]) -> Vec<u8> {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.write_all(request).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_end(&mut response).unwrap();
    response
}

#[test]
fn a_published_port_serves_100_clients_at_once() {
    let home = Home::new().with_reference();
    let sandbox = home.create(&["-p", "7000"], REFERENCE);
    let (mut server, address) = (sandbox.exec(&[], MIRROR).spawn(), &published(&sandbox));
    server.wait_for("ready");
    thread::scope(|scope| {
        for client in 0..100 {
            scope.spawn(move || {
                let request = noise(client, 50_000);
                assert!(exchange(address, &request).iter().eq(request.iter().rev()), "{client}");
            });
        }
    });
    server.wait().expect(0, "");
}

on_both_vmms!(a_port_is_held_while_its_sandbox_runs);
fn a_port_is_held_while_its_sandbox_runs(vmm: Vmm) {
    let home = Home::on(vmm);
    let sandbox = counting(&home, &["-p", "7000"]);
    let address = published(&sandbox);
    assert_eq!(exchange(&address, b"hello"), b"5\n");

    let same_port = format!("{address}:80");
    home.run(&["-p", &same_port], &home.busybox(), "true").fails(125, "PORT_IN_USE");
    sandbox.command("rm", &["-f"]).ok();
    TcpListener::bind(address).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_api_and_the_cli_forward_any_port() {
    let home = Home::new();
    let server = Server::start(&home);
    let sandbox = counting(&home, &[]);
    let forward = async |port, data: Vec<Vec<u8>>| -> Result<Vec<u8>, Status> {
        let target = Part::Target(Target { sandbox: sandbox.id.clone(), port });
        let parts =
            [target].into_iter().chain(data.into_iter().map(|data| Part::Data(data.into())));
        let requests: Vec<_> = parts.map(|part| ForwardPortRequest { part: Some(part) }).collect();
        let responses = server.sandboxes().forward_port(stream::iter(requests)).await?;
        responses.into_inner().map_ok(|response| response.data.to_vec()).try_concat().await
    };
    assert_eq!(forward(7000, vec![vec![0; 100_000]; 30]).await.unwrap(), b"3000000\n");
    let refusal = forward(7001, Vec::new()).await.unwrap_err();
    assert_eq!(Reason::of(&refusal), Some(Reason::ConnectionRefused), "{refusal}");

    let mut command = sandbox.command("forward", &["7000"]).spawn();
    command.wait_until("it prints its address", |it| it.stdout().ends_with('\n'));
    assert_eq!(exchange(command.stdout().trim(), b"hello"), b"5\n");
}

#[test]
fn a_client_that_breaks_off_resets_the_guests_side() {
    let home = Home::new();
    let sandbox = home.create(&["-p", "7000"], &home.busybox());
    let mut server = sandbox.exec(&[], "exec nc -l -p 7000 -e sh -c 'cat > /got 2> /why'").spawn();
    eventually("it listens", || sandbox.sh("netstat -ltn").contains(":7000"));
    let mut client = TcpStream::connect(published(&sandbox)).unwrap();
    client.write_all(b"part").unwrap();
    server.wait_until("the part has arrived", |_| sandbox.sh("cat /got; true") == "part");

    rustix::net::connect_unspec(&client).unwrap();
    server.wait().expect(1, "");
    assert!(sandbox.sh("cat /why").contains("reset"));
    sandbox.command("extend", &["--idle-timeout", "1s"]).ok();
    assert_eq!(sandbox.stop_cause()["kind"], "idle");
}
