use serde::Deserialize;

use super::*;
use crate::Address;

#[derive(Debug, Deserialize)]
struct Front {
    listen: Address,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rest {
    #[serde(default)]
    limits: Limits,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Limits {
    max_jobs: u32,
    strict: bool,
}

fn read(text: &str, variables: &[(&str, &str)]) -> Result<(Address, Limits), String> {
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    let read = Settings::parse(Path::new("x.toml"), text.into(), "APP", variables)
        .and_then(|mut it| Ok((it.take::<Front>()?.listen, it.finish::<Rest>()?.limits)));
    read.map_err(|error| error.to_string())
}

#[test]
fn variables_override_single_keys() {
    let variables =
        [("APP_LISTEN", "http://[::1]:7"), ("APP_LIMITS__MAX_JOBS", "9"), ("APPLE", "x")];
    let settings = read("[limits]\nmax_jobs = 1\nstrict = true", &variables).unwrap();
    assert_eq!(settings.0.to_string(), "http://[::1]:7");
    assert_eq!(settings.1, Limits { max_jobs: 9, strict: true });
}

#[test]
fn a_file_saved_on_windows_loads() {
    let settings = read("\u{feff}listen = 'unix:/a'\r\n[limits]\r\nmax_jobs = 2\r\n", &[]).unwrap();
    assert_eq!((settings.0, settings.1.max_jobs), (Address::Unix("/a".into()), 2));
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_line() {
    let error = read("listen = 'unix:/a'\n[limits]\nmax_job = 2", &[]).unwrap_err();
    assert!(
        error.contains("x.toml") && error.contains("line 3") && error.contains("max_job"),
        "{error}"
    );
    let error = read("listen = 'localhost'", &[]).unwrap_err();
    assert!(error.contains("line 1") && error.contains("is not an address"), "{error}");
}

#[test]
fn a_mistake_in_a_variable_is_named_with_its_key() {
    let error = read("listen = 'unix:/a'", &[("APP_LIMITS__MAX_JOBS", "many")]).unwrap_err();
    assert!(error.contains("APP_*") && error.contains("limits.max_jobs"), "{error}");
}
