//! The parts of a host, put together.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::FutureExt;
use lamina_blobstore::{Copier, Store};
use lamina_cache::Cache;
use lamina_host_common::{Context, Error, blocking, log_failure};
use lamina_proto::v1::{PullImageRequest, image_event::Event};
use lamina_service::{Pool, Services};
use lamina_state::{HostFile, Records};
use lamina_types::Tenant;
use tokio_util::sync::CancellationToken;

use crate::{
    admission::{Admission, Starts},
    api::{
        self, CacheApi, FileApi, HostApi, HostName, ImageApi, ProcessApi, SandboxApi, SnapshotApi,
    },
    blobs::Blobs,
    builders::Builders,
    commit::Committer,
    config::Config,
    drain::Drainer,
    fleet::{Fleet, Member},
    gauges::Gauges,
    images::Images,
    inspection::Inspector,
    launcher::{Rules, UsualShapes, VmLauncher},
    logs::Logs,
    maintenance::Maintenance,
    mounts::Mounts,
    power::Power,
    reservations::{Bookings, Custodian, Holds},
    sandboxes::{Disks, Sandboxes},
    snapshots::Snapshots,
    supervisors::Supervisors,
    visits::Visits,
};

const SANDBOXES: &str = "sandboxes";

/// Runs sandboxes on this machine. They go on running when it and its services are dropped.
pub struct Host {
    services: Services,
    records: Records,
    gauges: Gauges,
    cache: Cache,
    shapes: UsualShapes,
    power: Power,
    member: Member,
    drainer: Drainer,
    mounts: Mounts,
}

/// A host's home cannot be used.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct OpenError(#[from] Error);

impl Host {
    /// Opens `home`, with whatever sandboxes it holds. Neither the kernel, the store nor a builder
    /// is touched until a call needs it.
    pub async fn open(
        home: &Path,
        config: Config,
        kernel: PathBuf,
        store: Store,
        builders: Pool,
    ) -> Result<Self, OpenError> {
        let [home, kernel] = [home, &kernel].map(|it| std::path::absolute(it).at("find", it));
        let (home, kernel) = (home?, kernel?);
        let (home, file, records) = blocking(move || {
            let records = Records::open(&home.join(SANDBOXES))?;
            HostFile::open(&home, &records).map(|file| (home, file, records))
        })
        .await?;
        let cache = cache_in(&home, &config, &store);
        let (builders, closed) = (Builders::new(builders), CancellationToken::new());

        let admission = Admission::new(&config, &file);
        let starts = Arc::new(Starts::new(&config));
        let templates = config.templates.cache(&home, config.cache.min_free)?;
        let blobs = Blobs::new(&cache, &templates, &records);
        let images = Images::new(&home, &store, &blobs, &builders);
        let mounts = Mounts {
            home: home.clone(),
            store: store.clone(),
            images: images.clone(),
            blobs: blobs.clone(),
        };
        let custodian = Custodian::new(&store, &file, &records);
        let holds = Holds::new(&custodian, &records);
        let supervisors = Supervisors::new(&records);
        let logs = Logs {
            supervisors: supervisors.clone(),
            custodian: custodian.clone(),
            limits: config.log_limits(),
        };
        let drainer = Drainer::new(&file, &supervisors, config.disk_full_timeout, &closed);
        let launcher = VmLauncher {
            kernel,
            default_boot: config.defaults.boot(),
            rules: Rules::new(&config),
            settings: config.for_supervisors(&templates),
            starts: starts.clone(),
            images: images.clone(),
            blobs: blobs.clone(),
            supervisors: supervisors.clone(),
        };
        let shapes = UsualShapes::new(&config.templates, &config.defaults, &launcher)?;
        let snapshots = Snapshots {
            store: store.clone(),
            blobs: blobs.clone(),
            builders: builders.clone(),
            records: records.clone(),
        };
        let sandboxes = Arc::new(Sandboxes {
            host: file.id,
            disks: Disks::new(&home, &config.defaults),
            defaults: config.defaults,
            records: records.clone(),
            admission: admission.clone(),
            bookings: Bookings::new(file.id, &store, &records),
            holds: holds.clone(),
            custodian,
            snapshots: snapshots.clone(),
            launcher: launcher.clone(),
            captures: Default::default(),
        });
        let member = Member::new(Fleet::new(&sandboxes, &drainer), &closed);
        let power = Power { sandboxes: sandboxes.clone(), supervisors: supervisors.clone() };
        let visits = Visits {
            supervisors: supervisors.clone(),
            power: power.clone(),
            admission: admission.clone(),
            launcher,
        };
        let maintenance = Maintenance {
            records: records.clone(),
            jail: config.jail,
            blobs,
            templates,
            images: images.clone(),
            holds,
        };

        maintenance.sweep().await?;
        // What can leave must not be stopped before a service has had its chance to say that it is one.
        if drainer.current().await?.is_some_and(|it| !it.moves) {
            drainer.attend().await?;
        }
        maintenance.start(config.scrub_interval, &closed);

        let gauges = Gauges {
            capacity: admission.capacity,
            records: records.clone(),
            starts: starts.clone(),
            file: file.clone(),
        };
        let name = HostName::new(file.id, config.name);
        let services = api::services(
            CacheApi { cache: cache.clone(), maintenance },
            FileApi(visits.clone()),
            HostApi {
                name: name.clone(),
                capacity: admission.capacity,
                records: records.clone(),
                starts,
                drainer: drainer.clone(),
                member: member.clone(),
                cache: cache.clone(),
                _open: Arc::new(closed.drop_guard()),
            },
            ImageApi { host: name, images, builders: builders.clone() },
            ProcessApi { supervisors: supervisors.clone(), power: power.clone(), logs },
            SandboxApi {
                sandboxes: sandboxes.clone(),
                power: power.clone(),
                inspector: Inspector { supervisors: supervisors.clone(), cache: cache.clone() },
                committer: Committer { visits, builders },
                supervisors,
            },
            SnapshotApi { sandboxes, snapshots },
        );
        Ok(Self { services, records, gauges, cache, shapes, power, member, drainer, mounts })
    }

    /// For a host that will take many calls: keeps an index of its sandboxes in memory, where it would
    /// else read all of their records to find a name or to admit one.
    pub async fn keep_index(&self) -> Result<(), OpenError> {
        Ok(self.records.keep_index().await?)
    }

    /// For a service: takes up its work in its fleet and its drain, opens the ports of sleeping
    /// sandboxes again, and begins to make the templates that its settings list.
    pub async fn begin_service(&self) -> Result<(), OpenError> {
        self.member.resume_work().await?;
        self.drainer.attend().await?;
        tokio::spawn(self.power.clone().reopen_ports().map(log_failure));
        tokio::spawn(self.shapes.clone().make());
        Ok(())
    }

    /// Adds the host's gauges, and what its fault servers count, to this process's metrics. Of the
    /// hosts that share a home, the last to call this gets the latter.
    pub async fn publish_metrics(&self) -> Result<(), OpenError> {
        self.gauges.register();
        Ok(self.cache.collect_metrics().await.map_err(Error::from)?)
    }

    /// Mounts an image's tree at `folder`, read-only, until that is unmounted. It takes root.
    pub async fn mount_image(
        &self,
        tenant: &Tenant,
        image: &PullImageRequest,
        folder: &Path,
        observe: &(dyn Fn(Event) + Sync),
    ) -> Result<(), OpenError> {
        Ok(self.mounts.mount(tenant, image, folder, observe).await?)
    }

    /// The host's part of `lamina.v1`.
    pub fn into_services(self) -> Services {
        self.services
    }
}

/// Lets a builder in this process put the layers that it pulls straight into the cache of `home`.
pub fn copier(home: &Path, config: &Config, store: &Store) -> Copier {
    cache_in(home, config, store).copier()
}

fn cache_in(home: &Path, config: &Config, store: &Store) -> Cache {
    Cache::new(&home.join("cache"), store.clone(), config.cache.clone())
}

/// Brings the holds of the sandboxes in `home` up to date, as a running host does by itself.
pub async fn reconcile_holds(home: &Path, store: &Store) -> Result<(), OpenError> {
    let folder = home.join(SANDBOXES);
    if tokio::fs::try_exists(&folder).await.at("find", &folder)? {
        let (home, store) = (home.to_owned(), store.clone());
        let holds = blocking(move || {
            let records = Records::open(&folder)?;
            let custodian = Custodian::new(&store, &HostFile::open(&home, &records)?, &records);
            Ok(Holds::new(&custodian, &records))
        });
        holds.await?.reconcile().await?;
    }
    Ok(())
}

/// Becomes one of a host's helper processes, never to return, if this process was started as one.
///
/// A host starts its helpers from its own binary, so call this first in any `main` that opens one.
pub fn run_if_helper() {
    lamina_cache::run_if_helper();
    lamina_mount::run_if_helper();
    lamina_supervisor::run_if_helper();
}
