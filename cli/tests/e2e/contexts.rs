//! The CLI's named contexts, completions and man pages.

use std::fs;

use crate::support::Home;

#[test]
fn a_context_chooses_the_service_and_the_tenant() {
    let (server, client) = (Home::new(), Home::new().env("LAMINA_HOME", ""));
    let client = client.env("XDG_DATA_HOME", server.scratch("data"));
    let _services = [server.builder("builder").serve(), server.host(&["builder"]).serve()];
    let context = |args: &[&str]| client.lamina(&["context"]).args(args);
    let images = |flags: &[&str]| client.lamina(&["image", "ls", "--json"]).args(flags);
    let count = |program: crate::support::Program| program.json().as_array().unwrap().len();

    context(&["set", "ann's", &server.socket("host"), "--tenant", "ann"]).ok();
    context(&["set", "bob's", &server.socket("host"), "--tenant", "bob"]).ok();
    context(&["use", "ann's"]).ok();
    client.lamina(&["image", "pull", &client.busybox()]).ok();
    assert_eq!(count(images(&[])), 1);
    assert_eq!(count(images(&["--context", "ann's"]).env("LAMINA_CONTEXT", "bob's")), 1);
    assert_eq!(count(images(&[]).env("LAMINA_CONTEXT", "bob's")), 0);
    assert_eq!(count(images(&["--context", "local"])), 0);
    assert_eq!(count(images(&[]).env("LAMINA_HOME", client.path())), 0);
    assert_eq!(context(&["ls", "--json"]).json()[1]["current"], true);

    images(&["--context", "nobody's"]).fails(1, "there is no context");
    context(&["set", "bad", "example.test"]).fails(2, "is not an address");
    client.lamina(&["store", "gc", "--context", "ann's"]).fails(1, "takes no --context");
    context(&["rm", "ann's"]).ok();
    assert_eq!(count(images(&[])), 0);

    let file = client.scratch("config/lamina/contexts.toml");
    fs::write(&file, "version = 2\nnews = 1").unwrap();
    context(&["use", "local"]).fails(1, "newer than this release");
    assert_eq!(fs::read_to_string(file).unwrap(), "version = 2\nnews = 1");
}

#[test]
fn completions_and_man_pages_cover_the_commands() {
    let home = Home::new();
    let script = home.lamina(&["completions", "bash"]).ok();
    let ask = r#"COMP_WORDS=(lamina host un); COMP_CWORD=2; _lamina lamina un host; echo "${COMPREPLY[@]}""#;
    assert_eq!(home.program("bash", &[]).stdin(format!("{script}\n{ask}")).ok(), "undrain");

    let folder = home.scratch("man");
    home.lamina(&["man", folder.to_str().unwrap()]).ok();
    assert!(fs::read_to_string(folder.join("lamina-host-drain.1")).unwrap().contains("deadline"));
}
