use serde_json::{Value, json};

use super::*;

fn entry(file: &Value, registry: &str) -> Result<Option<Entry>, String> {
    ConfigFile::parse(file.to_string().as_bytes())?.entry_for(registry)
}

fn stored(username: &str, password: &str) -> Option<Entry> {
    let (username, password) = (username.to_owned(), password.to_owned());
    Some(Entry::Stored(RegistryCredentials { username, password, ..Default::default() }))
}

fn helper(name: &str, server: &str) -> Option<Entry> {
    Some(Entry::Helper { name: name.into(), server: server.into() })
}

#[test]
fn each_registry_gets_its_own_entry() {
    let file = json!({
        "auths": {
            "https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="},
            "a.test:5000": {"username": "ann", "password": "secret", "auth": ""},
            "b.test": {},
            "c.test": {"auth": "aHViOmE6Yg"},
        },
        "credHelpers": {"c.test": "cloud"},
        "credsStore": "keyring",
    });
    assert_eq!(entry(&file, "docker.io"), Ok(stored("hub", "a:b")));
    assert_eq!(entry(&file, "a.test:5000"), Ok(stored("ann", "secret")));
    assert_eq!(entry(&file, "a.test"), Ok(helper("keyring", "a.test")));
    assert_eq!(entry(&file, "b.test"), Ok(helper("keyring", "b.test")));
    assert_eq!(entry(&file, "c.test"), Ok(helper("cloud", "c.test")));
}

#[test]
fn helpers_know_docker_hub_by_its_old_url() {
    assert_eq!(
        entry(&json!({"credsStore": "pass"}), "docker.io"),
        Ok(helper("pass", "https://index.docker.io/v1/"))
    );
}

#[test]
fn empty_files_hold_nothing() {
    for bytes in ["", " \r\n", "\u{feff}{}", r#"{"auths": null, "credsStore": ""}"#] {
        assert_eq!(ConfigFile::parse(bytes.as_bytes()).unwrap().entry_for("a.test"), Ok(None));
    }
}

#[test]
fn errors_quote_no_secret() {
    for file in [
        json!({"auths": {"a.test": "hunter2"}}),
        json!({"auths": {"a.test": {"auth": "hunter2!"}}}),
    ] {
        assert!(!entry(&file, "a.test").unwrap_err().contains("hunter2"));
    }
}
