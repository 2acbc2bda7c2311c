//! Each call of FileService.

use futures::{StreamExt, stream};
use lamina_proto::{
    Reason,
    v1::{file_info::Type, write_file_request::Target},
};

use super::client::{Client, answer, parts, requests};
use crate::support::{Home, Layer, Sandbox, Server, Vmm, eventually, noise, on_both_vmms};

on_both_vmms!(async files_are_read_written_listed_and_removed);
async fn files_are_read_written_listed_and_removed(vmm: Vmm) {
    let home = Home::on(vmm);
    let server = Server::start(&home);
    let flags = ["-u", "app", "-w", "/tmp", "--tmpfs", "/small:1M"];
    let sandbox = home.create(&flags, &home.busybox());
    let client = Client::new(&server, &sandbox);

    check_contents(&client).await;
    check_modes_and_owners(&client, &sandbox).await;
    check_failed_writes(&client, &sandbox).await;
    check_special_files(&client, &sandbox).await;
    check_stat_and_list(&client, &sandbox).await;
    check_trees(&client, &sandbox).await;
    check_removal(&client, &sandbox).await;
}

async fn check_contents(client: &Client) {
    // More than one message can hold.
    let data = noise(1, 5 << 20);
    let written = client.write(client.target("new/big"), &data).await.unwrap();
    assert_eq!((written.name.as_str(), written.size_bytes), ("big", 5 << 20));
    assert!(client.read("/tmp/new/big", 0, 0).await.unwrap() == data);
    assert_eq!(client.read("new/big", 300_000, 10).await.unwrap(), data[300_000..300_010]);
    assert_eq!(client.read("new/big", 6 << 20, 0).await.unwrap(), b"");

    client.write(client.target("new/big"), b"").await.unwrap();
    assert_eq!(client.read("new/big", 0, 0).await.unwrap(), b"");
    // Its size is given as zero.
    assert_eq!(client.read("/proc/sys/kernel/ostype", 0, 0).await.unwrap(), b"Linux\n");
    // It is a mount point, which cannot be renamed over.
    client.write(client.target("/etc/hosts"), b"::1 mine\n").await.unwrap();
    assert_eq!(client.read("/etc/hosts", 0, 0).await.unwrap(), b"::1 mine\n");

    assert_eq!(client.read("absent", 0, 0).await, Err(Reason::FileNotFound));
    assert_eq!(client.read("", 0, 0).await, Err(Reason::InvalidRequest));
}

async fn check_modes_and_owners(client: &Client, sandbox: &Sandbox<'_>) {
    let write = async |path, mode, owner: &str| {
        let target = Target { mode, owner: owner.into(), ..client.target(path) };
        client.write(target, b"x").await.map(|file| (file.mode, file.uid, file.gid))
    };
    assert_eq!(write("/srv/a/plain", None, "").await, Ok((0o644, 1000, 1000)));
    assert_eq!(sandbox.sh("stat -c %a:%U /srv /srv/a"), "755:app\n755:app");
    assert_eq!(write("/srv/a/given", Some(0o4750), "root:55").await, Ok((0o4750, 0, 55)));
    assert_eq!(write("/srv/a/given", None, "").await, Ok((0o4750, 0, 55)));
    assert_eq!(write("/srv/a/given", Some(0), "app").await, Ok((0, 1000, 1000)));
    assert_eq!(write("/srv/a/given", None, "nobody").await, Err(Reason::UserNotFound));
    assert_eq!(write("/sys/kernel/new", None, "").await, Err(Reason::FileDenied));
}

/// The file stays as it was, and nothing is left beside it.
async fn check_failed_writes(client: &Client, sandbox: &Sandbox<'_>) {
    let target = || client.target("/small/f");
    client.write(target(), b"old").await.unwrap();
    assert_eq!(client.write(target(), &noise(2, 2 << 20)).await, Err(Reason::NoSpace));

    let mut service = client.service.clone();
    let unfinished = || requests(parts(target(), b"new", false));
    assert_eq!(answer(service.write_file(unfinished()).await), Err(Reason::UploadIncomplete));

    let endless = unfinished().chain(stream::pending());
    let call = tokio::spawn(async move { service.write_file(endless).await });
    eventually("the write has begun", || sandbox.sh("ls -A /small") != "f");
    assert_eq!(client.read("/small/f", 0, 0).await.unwrap(), b"old");
    call.abort();
    eventually("the cancelled write has gone", || sandbox.sh("ls -A /small") == "f");
    assert_eq!(client.read("/small/f", 0, 0).await.unwrap(), b"old");
}

async fn check_special_files(client: &Client, sandbox: &Sandbox<'_>) {
    sandbox.sh("mkdir odd; mkfifo odd/fifo; ln -s fifo odd/link; ln -s loop odd/loop");
    for path in ["odd", "odd/fifo", "odd/link", "odd/loop", "odd/fifo/below", "/dev/zero"] {
        assert_eq!(client.read(path, 0, 0).await, Err(Reason::FileConflict), "{path}");
        assert_eq!(
            client.write(client.target(path), b"x").await,
            Err(Reason::FileConflict),
            "{path}"
        );
    }
    assert_eq!(client.list("odd/fifo", 0, "").await, Err(Reason::FileConflict));
}

async fn check_stat_and_list(client: &Client, sandbox: &Sandbox<'_>) {
    let link = client.stat("/bin/sh", false).await.unwrap();
    assert_eq!((link.r#type(), link.link_target.as_str()), (Type::Symlink, "busybox"));
    let file = client.stat("/bin/sh", true).await.unwrap();
    assert_eq!(
        (file.r#type(), file.mode, file.modify_time.unwrap().seconds),
        (Type::File, 0o755, 1_700_000_000)
    );
    assert_eq!(client.stat("odd/fifo", false).await.unwrap().r#type(), Type::Other);
    assert_eq!(client.stat("/", false).await.unwrap().r#type(), Type::Directory);
    assert_eq!(client.stat("absent", false).await, Err(Reason::FileNotFound));

    sandbox.sh("mkdir many; cd many; touch $(seq 100 349) $(printf 'z\\344')");
    let (mut pages, mut token) = (Vec::new(), String::new());
    while pages.is_empty() || !token.is_empty() {
        let page = client.list("many", 0, &token).await.unwrap();
        pages.push(page.files.into_iter().map(|file| file.name).collect::<Vec<_>>());
        token = page.next_page_token;
    }
    assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [100, 100, 51]);
    let names = (100..350).map(|number| number.to_string()).chain(["z\u{fffd}".into()]);
    assert_eq!(pages.concat(), names.collect::<Vec<_>>());
}

async fn check_trees(client: &Client, sandbox: &Sandbox<'_>) {
    let tar = client.read_tree("odd").await.unwrap();
    client.write_tree("made/here", &tar, true).await.unwrap();
    assert_eq!(
        sandbox.sh("cd made/here; stat -c %n:%F:%U odd odd/fifo; readlink odd/link"),
        "odd:directory:app\nodd/fifo:fifo:app\nfifo"
    );

    assert_eq!(client.read_tree("absent").await, Err(Reason::FileNotFound));
    assert_eq!(client.write_tree("cut", &tar, false).await, Err(Reason::UploadIncomplete));
    assert_eq!(client.write_tree("junk", &noise(3, 2000), true).await, Err(Reason::InvalidRequest));
    let through_a_link: Vec<u8> = Layer::new().symlink("up", "/etc").file("up/planted", "").into();
    assert_eq!(
        client.write_tree("links", &through_a_link, true).await,
        Err(Reason::InvalidRequest)
    );
    assert_eq!(client.stat("/etc/planted", false).await, Err(Reason::FileNotFound));
}

async fn check_removal(client: &Client, sandbox: &Sandbox<'_>) {
    sandbox.sh("ln -s /tmp/many made/inner; ln -s many outer; mkdir empty");
    assert_eq!(client.remove("made", false).await, Err(Reason::FileConflict));
    for (path, recursive) in
        [("made", true), ("outer/", true), ("empty", false), ("/bin/yes", false)]
    {
        client.remove(path, recursive).await.unwrap();
        assert_eq!(client.remove(path, recursive).await, Err(Reason::FileNotFound), "{path}");
    }
    for path in ["/", ".", "many/..", ""] {
        assert_eq!(client.remove(path, true).await, Err(Reason::InvalidRequest), "{path}");
    }
    // No link led the removal into this folder.
    assert_eq!(sandbox.sh("ls many | wc -l"), "251");
}
