//! From a sandbox that is on record as starting to one that takes calls.

use std::{convert::Infallible, future::pending, sync::Arc, time::SystemTime};

use lamina_cache::Attachment;
use lamina_host_common::{Result, blocking, log_failure};
use lamina_proto::{
    describe,
    inner::v1::{BootRequest, SavedState},
    v1::{Sandbox, StartProcessRequest, StopCause, sandbox::State},
};
use lamina_state::{PROCESSES, SandboxRecord, commands::CommandTable, saved};
use lamina_vmm::{Console, Remapper, provenance};
use tokio::sync::mpsc;

use super::{Run, live::Live, status::from_now};
use crate::{
    activity::Activity,
    boot::{Booted, Start},
    commands::{Commands, Origin},
    guest::Guest,
    orders::{Controls, Order},
    ports::Ports,
    service::Server,
    wiring::Wiring,
};

impl Run<'_> {
    /// Nothing of the VM is left when this returns.
    pub(super) async fn live(
        &mut self,
        request: BootRequest,
        console: &mut Console,
    ) -> Result<StopCause> {
        let (blobs, folder) = (self.launch.blobs.attach().await?, self.status.folder());
        let saved = match self.launch.resume {
            Some(_) => Some(blocking(move || saved::open(&folder)).await?),
            None => None,
        };
        let SandboxRecord { spec, host_ports, .. } = &self.status.record;
        let mut ports = match self.ports.take() {
            Some(kept) => kept,
            None => Ports::bind(&spec.ports, host_ports).await?,
        };
        let machine = saved.as_ref().and_then(|it| it.machine.as_ref());
        let card = machine.map_or(spec.card(), |it| it.card());
        let wiring = Wiring::acquire(spec, card, &self.launch.settings.network).await?;

        let mut start = self.start(&blobs, console);
        let (mut vm, mut route, booted) = match &saved {
            Some(state) => {
                start.restore(state, &wiring, request).await.map(|(vm, it)| (vm, None, it))?
            }
            None => start
                .bring_up(&wiring, request)
                .await
                .map(|(vm, route, it)| (vm, Some(route), it))?,
        };
        let status = &mut self.status.record.status;
        (status.from_saved_memory, status.from_template, status.vmm_pid) =
            (saved.is_some(), false, vm.pid());
        status.cold_boot_reason.clear();
        if let Some(route) = &route {
            route.report(status);
            self.launch.hardware = route.vm(&self.launch.hardware).0;
        }
        let opened = self.open(booted, saved, &wiring, &ports, &blobs, console).await;
        // Before the host hears of the sandbox, and so before it can be deleted.
        if let Some(route) = &mut route {
            route.follow_up(&self.launch.settings).await;
        }
        let (guest, tethers, inbox) = match opened {
            Ok(opened) => opened,
            Err(error) => {
                vm.kill().await;
                return Err(error);
            }
        };
        ports.forward(&guest.link.agent(), &guest.activity);
        self.host.tell(&self.status.record.public()).await;

        let machine = provenance::describe(&self.launch.hardware, card)?;
        let remapper = vm.remapper();
        let mut live = Live {
            guest: &guest,
            vm: &mut vm,
            machine,
            wiring: &wiring,
            ports: &mut ports,
            blobs: &blobs,
            console,
        };
        let cause = tokio::select! {
            cause = self.serve(&mut live, tethers, inbox) => cause,
            never = use_plain_files(&blobs, &remapper) => match never {},
        };
        vm.kill().await;
        guest.commands.abandon().await;
        self.ports = Some(ports);
        cause
    }

    fn start<'a>(&'a mut self, blobs: &'a Attachment, console: &'a mut Console) -> Start<'a> {
        let caller =
            (self.status.record.tethered || self.launch.visit.is_some()).then_some(&mut *self.host);
        Start { launch: self.launch, folder: self.status.folder(), blobs, console, caller }
    }

    /// Gets the commands going and takes calls. Ends with the sandbox on record as running.
    async fn open(
        &mut self,
        Booted { link, has_mounts, warning }: Booted,
        saved: Option<SavedState>,
        wiring: &Wiring,
        ports: &Ports,
        blobs: &Attachment,
        console: &mut Console,
    ) -> Result<(Guest, Activity, mpsc::Receiver<Order>)> {
        let (folder, activity) = (self.status.folder(), Activity::default());
        let table = CommandTable::open(folder.join(PROCESSES), self.launch.settings.logs).await?;
        let commands =
            Commands::new(self.launch.commands.clone(), link.agent(), table, activity.clone());
        let guest = Guest { link, commands: commands.into(), activity };
        let ((orders, inbox), tethers) = (mpsc::channel(16), Activity::default());
        let controls =
            Controls { orders, tethers: tethers.clone(), sandbox: self.status.subscribe() };
        let server = Server::start(
            &folder,
            guest.link.channel(),
            &guest.commands,
            wiring,
            &guest.activity,
            controls,
        );
        self.server = Some(server.await?);

        let opened = async {
            match saved {
                Some(state) => self.go_on(&guest, state, blobs, console).await?,
                None => self.bury(&guest.commands).await,
            }
            let (record, mut command_failure) = (self.status.record.clone(), String::new());
            if self.launch.resume.is_none_or(|it| it.starts_command) {
                let main_command = start_main_command(&record, &guest.commands, has_mounts);
                command_failure = self.start(blobs, console).step(main_command).await?;
            }
            self.launch.timeline.end("root");
            let start_phases = self.launch.timeline.phases();
            let running = |it: &mut SandboxRecord| {
                it.status.warnings.extend(warning);
                it.status = Sandbox {
                    state: State::Running.into(),
                    start_time: Some(SystemTime::now().into()),
                    expire_time: it.status.expire_time.or(from_now(it.spec.lifetime)),
                    start_phases,
                    ports: ports.published(),
                    command_failure,
                    ..std::mem::take(&mut it.status)
                };
                it.host_ports = it.status.ports.iter().map(|port| port.host_port).collect();
            };
            self.status.update(running).await
        };
        match opened.await {
            Ok(()) => Ok((guest, tethers, inbox)),
            Err(error) => {
                guest.commands.abandon().await;
                Err(error)
            }
        }
    }

    /// Lets a restored guest's commands go on. It has not touched its disk until then, so whatever
    /// fails before leaves a paused sandbox whole.
    async fn go_on(
        &mut self,
        guest: &Guest,
        state: SavedState,
        blobs: &Attachment,
        console: &mut Console,
    ) -> Result<()> {
        let SandboxRecord { pause_cause, spec, .. } = &self.status.record;
        let main_is_last =
            spec.auto_remove && self.launch.resume.is_some_and(|it| !it.starts_command);
        let (is_copy, folder) = (pause_cause.is_none(), self.status.folder());
        let revived = guest.commands.revive(state.commands, is_copy, main_is_last).await?;
        if !is_copy {
            self.status.update(|it| it.pause_cause = None).await?;
        }
        revived.into_iter().for_each(|command| guest.commands.clone().follow(command));
        self.start(blobs, console).step(guest.thaw()).await?;
        let clear =
            if self.launch.hardware.vmm.saves_changes() { saved::expire } else { saved::discard };
        log_failure(blocking(move || clear(&folder)).await);
        Ok(())
    }

    /// For a guest that has booted in place of a saved one: completes the logs of that one's commands.
    async fn bury(&self, commands: &Commands) {
        let folder = self.status.folder();
        let left = blocking(move || {
            let state = saved::read(&folder);
            saved::discard(&folder).and(state)
        });
        log_failure(async { commands.bury(left.await?.unwrap_or_default().commands).await }.await);
    }
}

/// Later sandboxes map a blob's plain file, so one that kept its lazy file would hold a second copy.
async fn use_plain_files(blobs: &Attachment, remapper: &Remapper) -> Infallible {
    let switch = async {
        for (index, path) in blobs.arrival().await {
            remapper.replace(*index, path).await?;
        }
        Ok(blobs.release().await?)
    };
    log_failure(switch.await);
    pending().await
}

/// A sandbox that has run before must come up even without it, or its files would be out of reach.
/// Returns why the command has not started, in that case.
async fn start_main_command(
    record: &SandboxRecord,
    commands: &Arc<Commands>,
    has_mounts: bool,
) -> Result<String> {
    let Some(command) = record.spec.command.clone() else { return Ok(String::new()) };
    if !has_mounts {
        return Ok("the upper is full, and has no room for all of its mounts".into());
    }
    let request = StartProcessRequest { command: Some(command), ..Default::default() };
    let origin = Origin::Spec { is_last: record.spec.auto_remove };
    match commands.clone().start(request, origin, |_| Ok(())).await {
        Err(error) if record.status.start_time.is_some() => Ok(describe(&error)),
        started => started.map(|()| String::new()),
    }
}
