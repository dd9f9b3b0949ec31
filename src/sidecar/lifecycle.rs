//! A sidecar from start to stop.

use std::fs::File;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR2};
use tracing::{info, warn};

use super::handover::{self, Estate, Predecessor, Successor};
use super::logging::Logging;
use super::{allocator, upgrade};
use crate::admin::{self, Api, Presence};
use crate::config::{Config, Flags};
use crate::control::Target;
use crate::disk::SystemDisk;
use crate::jobs::{Manager, Process, Store, publish_protection};
use crate::keys::Glob;
use crate::policy::{Policies, Scheduler, Warnings};
use crate::proxy::{Listeners, Proxy, ProxySettings};
use crate::upstream::{Access, Deployment, Dialer, Endpoint, server_config};

const TICK: Duration = Duration::from_millis(250);
/// Clients are passed on for this long, however short the drain's timeout is.
const LONGEST_PASSAGE: Duration = Duration::from_secs(10);
const DRAIN_POLL: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Fresh,
    /// From the sidecar that has the state directory, if one does.
    Takeover,
}

#[derive(Debug)]
enum Event {
    Reload,
    Upgrade,
    Stop,
    Succeeded(Successor),
}

struct Sidecar {
    flags: Flags,
    config: Config,
    presence: Presence,
    proxy: Arc<Proxy>,
    manager: Arc<Manager>,
    policies: Arc<Mutex<Policies>>,
    /// The `protect` that the state directory has not taken yet.
    unpublished: Mutex<Option<Vec<Glob>>>,
}

pub fn serve(flags: Flags, config: Config, access: Access, start: Start) -> Result<()> {
    let _logging = Logging::start(config.serve.log_format);
    allocator::return_large_blocks();
    let limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).ok();
    let (notify, events) = mpsc::channel();
    forward_signals(notify.clone())?;
    let (predecessor, lock, listeners) = claim(&config, start)?;
    let (lock, listeners) = (Arc::new(lock), Arc::new(listeners));
    let token = Presence::make_token_once(&config.state_dir)?;

    let admin = &config.serve.admin;
    ensure!(matches!(admin, Endpoint::Tcp { .. }), "--admin must be HOST:PORT");
    let opened = listeners.open(&format!("admin {admin}"), admin);
    let (admin_socket, admin) =
        opened.with_context(|| format!("cannot listen on {admin} for the admin API"))?;
    ensure!(
        !admin.is_public() || config.serve.public_admin,
        "{admin} is a public address, and the admin API has no TLS: listen on loopback, or pass --public-admin"
    );
    let sidecar = Sidecar::start(flags, config, access, predecessor.as_ref(), &admin, &listeners)?;
    let sidecar = Arc::new(sidecar);
    let warnings = Warnings::default();
    let api = Api::new(
        token,
        admin.clone(),
        sidecar.proxy.clone(),
        sidecar.manager.clone(),
        warnings.clone(),
    )?;
    let close_admin = admin::serve(admin_socket.into(), api)?;
    listeners.close_unclaimed();
    if predecessor.is_some() && events.try_iter().any(|event| matches!(event, Event::Stop)) {
        info!("told to stop before the takeover, so the running sidecar stays");
        sidecar.stop(None, &events);
        return Ok(());
    }
    sidecar.publish_protection(&sidecar.config.rules.protect);
    upgrade::tell_systemd_we_serve();
    match handover::listen(&sidecar.config.state_dir) {
        Ok(listener) => {
            let estate = Estate {
                lock: lock.clone(),
                listeners,
                proxy: sidecar.proxy.clone(),
                deployment: sidecar.manager.deployment().clone(),
            };
            std::thread::spawn(move || {
                notify.send(Event::Succeeded(Successor::wait_for(&listener, &estate)))
            });
        }
        Err(error) => warn!("no other sidecar will be able to take over from this one: {error}"),
    }
    sidecar.announce();
    sidecar.start_adopting(predecessor);
    sidecar.start_scheduler(warnings);
    let reloads = sidecar.start_reloader();
    info!(
        "listening on {}, admin on {admin}, upstream {}",
        sidecar.presence.listen, sidecar.presence.upstream
    );

    let successor = loop {
        match events.recv() {
            Ok(Event::Reload) => reloads.send(())?,
            Ok(Event::Upgrade) => upgrade::start_successor(),
            Ok(Event::Stop) | Err(_) => break None,
            Ok(Event::Succeeded(successor)) => {
                drop(close_admin);
                break Some(successor);
            }
        }
    };
    sidecar.stop(successor, &events);
    Ok(())
}

fn forward_signals(notify: mpsc::Sender<Event>) -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM, SIGUSR2])?;
    let event = |signal| match signal {
        SIGHUP => Event::Reload,
        SIGUSR2 => Event::Upgrade,
        _ => Event::Stop,
    };
    std::thread::spawn(move || signals.forever().try_for_each(|signal| notify.send(event(signal))));
    Ok(())
}

fn claim(config: &Config, start: Start) -> Result<(Option<Predecessor>, File, Listeners)> {
    let shown = config.state_dir.display();
    match (
        Presence::claim(&config.state_dir)
            .with_context(|| format!("cannot use the state directory {shown}"))?,
        start,
    ) {
        (Some(lock), _) => Ok((None, lock, Listeners::default())),
        (None, Start::Fresh) => {
            bail!(
                "another sidecar has locked {shown}: give this one its own --state-dir, or replace it with --takeover"
            )
        }
        (None, Start::Takeover) => {
            info!("asking the running sidecar to hand over");
            let (predecessor, lock, listeners) = Predecessor::ask(&config.state_dir)
                .context("cannot take over from the running sidecar, which may be stopping or have another successor")?;
            predecessor.briefing.check_descriptors().context("cannot take over")?;
            Ok((Some(predecessor), lock, listeners))
        }
    }
}

impl Sidecar {
    fn start(
        flags: Flags,
        config: Config,
        access: Access,
        predecessor: Option<&Predecessor>,
        admin: &Endpoint,
        listeners: &Arc<Listeners>,
    ) -> Result<Self> {
        let serve = &config.serve;
        let upstream = access.address.clone();
        let known = predecessor.and_then(|predecessor| predecessor.briefing.topology_of(&upstream));
        let deployment = Deployment::new(Dialer::new(access)?, config.tuning(Target::Auto), known);
        let deployment = Arc::new(deployment);
        let settings = ProxySettings {
            listen: serve.listen.clone(),
            tls: server_config(&serve.tls)?,
            may_expose: serve.allow_public || serve.tls.ca.is_some(),
            is_successor: predecessor.is_some(),
            must_log_in: predecessor.is_some_and(|it| it.briefing.has_logged_in()),
            announced_host: serve.announce_host.clone(),
            threads: serve.threads,
        };
        ensure!(
            settings.tls.is_none() || matches!(serve.listen, Endpoint::Tcp { .. }),
            "TLS needs a TCP listener"
        );
        let proxy = Proxy::start(settings, deployment.clone(), listeners.clone())?;
        let manager = Manager::new(
            Store::new(&config.state_dir),
            deployment,
            Process::Sidecar(proxy.watchlist()),
            config.rules.clone(),
        );
        let admin = admin.reachable();
        let (pid, listen) = (std::process::id(), proxy.address().clone());
        let policies = Arc::new(Mutex::new(config.policies.clone()));
        Ok(Self {
            flags,
            config,
            presence: Presence { pid, listen, admin, upstream },
            proxy,
            manager,
            policies,
            unpublished: Mutex::default(),
        })
    }

    fn publish_protection(&self, protect: &[Glob]) {
        let state_dir = &self.config.state_dir;
        let outcome = publish_protection(&SystemDisk, state_dir, protect);
        let unpublished = outcome.is_err().then(|| protect.to_vec());
        let earlier = std::mem::replace(&mut *self.unpublished.lock(), unpublished);
        if let (Err(error), None) = (outcome, earlier) {
            warn!(
                "`protect` will bind jobs with --upstream only once {} can be written: {error}",
                state_dir.display()
            );
        }
    }

    /// A full disk costs commands their way in, but does not keep clients from theirs.
    fn announce(&self) {
        if let Err(error) = self.presence.announce(&self.config.state_dir) {
            warn!(
                "commands will not find this sidecar: cannot write to {}: {error}",
                self.config.state_dir.display()
            );
        }
    }

    /// On a thread of its own, so that a config file that hangs keeps no signal waiting.
    fn start_reloader(self: &Arc<Self>) -> mpsc::Sender<()> {
        let (reloads, asked) = mpsc::channel();
        let sidecar = Arc::downgrade(self);
        std::thread::spawn(move || {
            loop {
                let is_asked = asked.recv_timeout(TICK).is_ok();
                let Some(sidecar) = sidecar.upgrade() else { return };
                if is_asked {
                    sidecar.reload();
                }
                let unpublished = sidecar.unpublished.lock().clone();
                if let Some(protect) = unpublished {
                    sidecar.publish_protection(&protect);
                }
            }
        });
        reloads
    }

    fn reload(&self) {
        let new = match Config::load(&self.flags) {
            Ok(new) => new,
            Err(error) => return warn!("the old settings stay in force: {error:#}"),
        };
        let old = &self.config;
        if (&new.serve, &new.upstream, &new.login, &new.state_dir)
            != (&old.serve, &old.upstream, &old.login, &old.state_dir)
        {
            warn!(
                "addresses, credentials and the other start-up settings change only with a restart or --takeover"
            );
        }
        self.manager.deployment().tune(new.tuning(Target::Auto));
        self.publish_protection(&new.rules.protect);
        self.manager.set_rules(new.rules);
        *self.policies.lock() = new.policies;
        info!("settings reloaded");
    }

    /// On a thread of its own, so that no job's files can keep a signal waiting.
    fn start_adopting(&self, predecessor: Option<Predecessor>) {
        let proxy = self.proxy.clone();
        let manager = self.manager.clone();
        let terms = self.terms();
        let adoption = proxy.begin_adoption();
        std::thread::spawn(move || {
            // Clients come first, since a job's `--if-unused` must see them all.
            if let Some(predecessor) = predecessor {
                predecessor.dismiss(terms.as_deref(), &adoption);
            }
            drop(adoption);
            while !proxy.is_draining() {
                manager.adopt();
                std::thread::sleep(TICK);
            }
        });
    }

    /// On a thread of its own, since starting a job may wait for a server.
    fn start_scheduler(&self, warnings: Warnings) {
        let mut scheduler = Scheduler::new(&self.config.state_dir, self.manager.clone(), warnings);
        let (proxy, policies) = (self.proxy.clone(), self.policies.clone());
        std::thread::spawn(move || {
            while !proxy.is_draining() {
                let policies = policies.lock().clone();
                scheduler.tick(&policies);
                std::thread::sleep(2 * TICK);
            }
        });
    }

    fn terms(&self) -> Option<String> {
        handover::terms(&self.proxy, &self.presence.upstream)
    }

    fn stop(&self, successor: Option<Successor>, events: &mpsc::Receiver<Event>) {
        info!("stopping");
        let deadline = Instant::now() + self.config.serve.drain_timeout;
        let is_told_again = || events.try_iter().any(|event| matches!(event, Event::Stop));
        self.proxy.stop_accepting();
        match successor {
            Some(successor) if successor.agrees_to(self.terms().as_deref()) => {
                // First, since a job could not see the use of its keys by clients that have left.
                self.manager.suspend_all();
                let deadline = deadline.max(Instant::now() + LONGEST_PASSAGE);
                successor
                    .pass_clients(&self.proxy, || Instant::now() >= deadline || is_told_again());
            }
            successor => {
                if successor.is_some() {
                    info!(
                        "clients are drained and not passed on, since they use TLS, or the \
                         successor has another listener, upstream or version"
                    );
                }
                self.proxy.drain();
                self.manager.suspend_all();
                drop(successor);
                while !self.proxy.is_drained() && Instant::now() < deadline && !is_told_again() {
                    std::thread::sleep(DRAIN_POLL);
                }
            }
        }
        if !self.proxy.is_drained() {
            warn!("closing {} connections that were still in use", self.proxy.traffic().open);
        }
    }
}
