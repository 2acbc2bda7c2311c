use std::time::SystemTime;

use lamina_blobstore::Tenant;
use lamina_proto::{
    Reason,
    v1::{SandboxSpec, stop_cause::Kind},
};
use tempfile::TempDir;

use super::*;

fn open() -> (TempDir, Sandboxes) {
    let home = tempfile::tempdir().unwrap();
    let sandboxes = Sandboxes::open(home.path()).unwrap();
    (home, sandboxes)
}

fn anything(_: &Record, _: &[Record]) -> Result<()> {
    Ok(())
}

fn starting(name: &str) -> Record {
    let spec = SandboxSpec { name: name.into(), ..SandboxSpec::default() };
    Record::new(
        SandboxId::random(lamina_blobstore::HostId([0; _])).unwrap(),
        Tenant::default(),
        spec,
    )
}

fn running(name: &str) -> Record {
    let mut record = starting(name);
    record.status.set_state(State::Running);
    record.status.start_time = Some(SystemTime::now().into());
    record
}

#[tokio::test]
async fn a_running_sandbox_whose_lock_is_free_has_crashed() {
    let (_home, sandboxes) = open();
    let record = running("web");
    let claim = sandboxes.register(&record, anything).await.unwrap();
    assert_eq!(sandboxes.find(&record.tenant, "web").await.unwrap().state(), State::Running);
    assert!(matches!(sandboxes.claim(&record.id).await, Err(Error::Running(_))));

    drop(claim);
    let (_claim, found) = sandboxes.claim(&record.id).await.unwrap();
    assert_eq!(found.status.stop_cause.unwrap().kind(), Kind::Crashed);
    assert_eq!(sandboxes.read(&record.id).await.unwrap().unwrap().state(), State::Stopped);
}

#[tokio::test]
async fn names_and_ids_are_taken_once_and_names_are_a_tenants_own() {
    let (_home, sandboxes) = open();
    let first = running("web");
    let _claim = sandboxes.register(&first, anything).await.unwrap();
    assert!(sandboxes.register(&first, anything).await.unwrap().is_none());
    assert!(matches!(
        sandboxes.register(&running("web"), anything).await,
        Err(Error::NameInUse(_))
    ));

    let other = Record { tenant: "other".parse().unwrap(), ..running("web") };
    assert!(sandboxes.register(&other, anything).await.unwrap().is_some());
    assert!(matches!(
        sandboxes.find(&other.tenant, first.id.as_str()).await,
        Err(Error::SandboxNotFound(_))
    ));
}

#[tokio::test]
async fn a_sweep_removes_only_what_nobody_can_use() {
    let (home, sandboxes) = open();
    let (crashed, booting) = (running("crashed"), starting("booting"));
    let _claim = sandboxes.register(&booting, anything).await.unwrap();
    for record in
        [&crashed, &starting("half-made"), &Record { tethered: true, ..running("tethered") }]
    {
        sandboxes.register(record, anything).await.unwrap();
    }
    sandboxes.sweep().unwrap();

    let mut kept = vec![crashed.id, booting.id];
    kept.sort();
    assert_eq!(sandboxes.ids().unwrap(), kept);
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 6);
}

#[tokio::test]
async fn a_record_of_a_newer_format_is_refused_and_kept() {
    let (_home, sandboxes) = open();
    let record = running("web");
    let path = sandboxes.register(&record, anything).await.unwrap().unwrap().record_path();
    fs::write(&path, b"lamina\x02\x00anything").unwrap();
    sandboxes.sweep().unwrap();
    assert_eq!(sandboxes.read(&record.id).await.unwrap_err().reason(), Reason::FormatTooNew);
}
