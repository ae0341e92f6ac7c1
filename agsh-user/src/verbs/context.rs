//! What a verb has to work with: its run's manifest, session and worker.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agsh_common::rights::Rights;
use nix::time::{ClockId, clock_gettime};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use super::{Failure, Refusal};
use crate::enforcer::messages::{RunId, RunRecord, Tier};
use crate::error::lock;
use crate::policy::{Access, Judge};
use crate::worker::messages::{Done, Job};
use crate::{text, wire};

/// How long a job on files may take. Only a hung file system comes near it.
pub const FILE_TIMEOUT: Duration = Duration::from_mins(2);
/// Observations kept for calls that have not finished yet.
const MAX_OBSERVATIONS: usize = 512;

/// Brings the kernel's news of a run up to date.
#[tonic::async_trait]
pub trait Witness: Send + Sync {
    /// Returns once everything that has happened so far has been passed to [`Context::observe`].
    async fn catch_up_with(&self, run: RunId);
}

#[derive(Clone)]
pub enum Observation {
    /// `recoverable` marks a refusal that programs often work around.
    Denied {
        origin: u32,
        refusal: Refusal,
        recoverable: bool,
    },
    LimitHit(String),
    DenialsLost(u64),
}

pub struct Context {
    pub record: RunRecord,
    pub judge: Judge,
    cwd: Mutex<String>,
    worker_socket: PathBuf,
    /// A connection that no call is using.
    idle: Mutex<Option<UnixStream>>,
    witness: Arc<dyn Witness>,
    /// Each with its time since boot.
    observations: Mutex<VecDeque<(Duration, Observation)>>,
}

/// A finished job, and where to look for what the kernel saw of it.
pub struct Outcome<T> {
    pub value: T,
    pub trail: Trail,
}

#[derive(Clone, Copy)]
pub struct Trail {
    origin: u32,
    since: Duration,
}

impl Context {
    pub fn new(record: RunRecord, judge: Judge, worker_socket: PathBuf, witness: Arc<dyn Witness>) -> Self {
        let cwd = Mutex::new(text::from_os(&record.sealed.workspace));
        Self { record, judge, cwd, worker_socket, idle: Mutex::default(), witness, observations: Mutex::default() }
    }

    /// The clock of the kernel's events.
    pub fn now() -> Duration {
        clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from).unwrap_or_default()
    }

    pub fn cwd(&self) -> String {
        lock(&self.cwd).clone()
    }

    pub fn set_cwd(&self, cwd: String) {
        *lock(&self.cwd) = cwd;
    }

    /// A path as an agent gives it, made absolute. `..` is left for the kernel, which knows of links.
    pub fn absolute(&self, path: &str) -> String {
        let joined = match Path::new(path).strip_prefix("~") {
            Ok(rest) => self.record.sealed.home.join(rest),
            Err(_) => Path::new(&self.cwd()).join(path),
        };
        text::from_os(joined.components().collect::<PathBuf>())
    }

    pub fn observe(&self, time: Duration, observation: Observation) {
        let mut observations = lock(&self.observations);
        if observations.len() == MAX_OBSERVATIONS {
            observations.pop_front();
        }
        observations.push_back((time, observation));
    }

    /// What the kernel saw of one job, and of the run's limits while it ran.
    pub async fn observed(&self, trail: Trail) -> Vec<Observation> {
        self.witness.catch_up_with(self.record.id).await;
        let concerns = |(time, observation): &&(Duration, Observation)| {
            *time >= trail.since
                && !matches!(observation, Observation::Denied { origin, .. } if *origin != trail.origin)
        };
        lock(&self.observations).iter().filter(concerns).map(|(_, observation)| observation.clone()).collect()
    }

    /// Has the worker do `job`. Dropping the future closes the connection, which cancels the job.
    pub async fn work<T: DeserializeOwned>(&self, job: &Job, timeout: Duration) -> Result<Outcome<T>, Failure> {
        let since = Self::now();
        let done = tokio::time::timeout(timeout, self.exchange::<T>(job)).await;
        let done =
            done.map_err(|_| Failure::Error(format!("the call took over {} s, and was abandoned", timeout.as_secs())))?;
        let Done { origin, result } =
            done.map_err(|error| Failure::Error(format!("the run's worker did not answer: {error}")))?;
        let trail = Trail { origin, since };
        let failure = match result {
            Ok(value) => return Ok(Outcome { value, trail }),
            Err(failure) => failure,
        };
        let refusal = match failure.refused {
            Some((path, need)) => self.explain(trail, path.into(), Rights(need)).await,
            None => None,
        };
        Err(refusal.map_or(Failure::Error(failure.message), |refusal| Failure::Denied(Box::new(refusal))))
    }

    async fn exchange<T: DeserializeOwned>(&self, job: &Job) -> std::io::Result<Done<T>> {
        let idle = lock(&self.idle).take();
        let mut connection = match idle {
            Some(connection) => connection,
            None => UnixStream::connect(&self.worker_socket).await?,
        };
        wire::send_async(&mut connection, job).await?;
        let done: Done<T> = wire::receive_async(&mut connection).await?;
        // A worker that is short of threads hangs up after its answer.
        if done.result.is_ok() {
            lock(&self.idle).get_or_insert(connection);
        }
        Ok(done)
    }

    /// The kernel's own report is best, since it knows which file was at fault. If there is none, the
    /// rules are asked, and if they allow it, the file's permissions refused.
    async fn explain(&self, trail: Trail, path: PathBuf, need: Rights) -> Option<Refusal> {
        let reported = self.observed(trail).await.into_iter().find_map(|observation| match observation {
            Observation::Denied { refusal, .. } => Some(refusal),
            _ => None,
        });
        reported.or_else(|| {
            let decision = match self.record.tier {
                Tier::Bpf => self.judge.decide(&Access::Path { path, need }),
                Tier::Landlock => self.judge.decide_unmounted(&path, &self.record.id.temporary_directory(), need),
            };
            (!decision.allowed).then(|| Refusal::by_rule(if need == Rights::EXEC { "exec" } else { "open" }, decision))
        })
    }
}
