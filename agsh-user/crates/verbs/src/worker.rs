//! One call, as its verb sees it.

use std::path::PathBuf;

use agsh_api::async_wire;
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::details::Listing;
use agsh_jobs::job::{self, Done, Job, Reply};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use unicode_normalization::UnicodeNormalization as _;

use crate::context::{Call, Context};
use crate::failure::Failure;
use crate::observation::{JobOrigin, Observation};
use crate::refusal::Refusal;

/// How many entries of a directory are searched for names like a missing one, and how many are offered.
const NEIGHBOURS_SEARCHED: usize = 5000;
const NEIGHBOURS_OFFERED: usize = 3;

/// A finished job, and where to look for what the kernel saw of it.
pub struct Outcome<T> {
    pub value: T,
    pub trail: JobOrigin,
}

impl Call {
    /// Has the worker do `job`. Dropping the future closes the connection, which cancels the job.
    pub async fn work<T: DeserializeOwned>(&self, job: &Job) -> Result<Outcome<T>, Failure> {
        let since = Context::now();
        let Done { origin, result } = self
            .exchange::<T>(job)
            .await
            .map_err(|error| Failure::Error(format!("the run's worker did not answer: {error}")))?;
        let trail = JobOrigin { origin, since };
        match result {
            Ok(value) => Ok(Outcome { value, trail }),
            Err(failure) => Err(self.explain(trail, failure).await),
        }
    }

    async fn exchange<T: DeserializeOwned>(&self, job: &Job) -> std::io::Result<Done<T>> {
        let idle = lock(&self.idle).take();
        let mut connection = match idle {
            Some(connection) => connection,
            None => UnixStream::connect(&self.worker_socket).await?,
        };
        async_wire::send_async(&mut connection, job).await?;
        let mut keep = true;
        loop {
            match async_wire::receive_async(&mut connection).await? {
                Reply::Progress(news) => self.tell(|| text::clip(&news)),
                Reply::Closing => keep = false,
                Reply::Done(done) => {
                    if keep {
                        lock(&self.idle).get_or_insert(connection);
                    }
                    return Ok(done);
                }
            }
        }
    }

    async fn explain(&self, trail: JobOrigin, failure: job::Failure) -> Failure {
        let job::Failure { mut message, refused, missing } = failure;
        if let Some((path, need)) = refused
            && let Some(refusal) = self.refusal(trail, text::to_path(&path), Rights(need)).await
        {
            return refusal.into();
        }
        if let Some(missing) = missing {
            message += &self.neighbours(text::to_path(&missing)).await.unwrap_or_default();
        }
        Failure::Error(message)
    }

    /// The kernel's own report is best, since it knows which file was at fault. If there is none, the
    /// rules are asked, and if they allow it, the file's permissions refused.
    async fn refusal(&self, trail: JobOrigin, path: PathBuf, need: Rights) -> Option<Refusal> {
        // A job goes on after some denials, so it is the last that stopped it.
        let reported = self.observed(trail).await.into_iter().rev().find_map(|observation| match observation {
            Observation::Denied { origin, refusal, recoverable: false } if origin == trail.origin => Some(refusal),
            _ => None,
        });
        if reported.is_some() {
            return reported;
        }
        let decision = self.decide(path, need);
        if decision.allowed {
            return None;
        }
        Some(Refusal::by_rule(if need == Rights::EXEC { "exec" } else { "open" }, decision))
    }

    /// A sentence that offers the names most like `missing`, if the run may list its directory.
    async fn neighbours(&self, missing: PathBuf) -> Option<String> {
        let directory = missing.parent()?;
        let wanted = folded(&text::from_path(missing.file_name()?));
        if !self.decide(directory.into(), Rights::READ).allowed {
            return None;
        }
        let job = Job::ListDir { path: text::from_path(directory), max_entries: NEIGHBOURS_SEARCHED };
        let Listing { entries, .. } = self.exchange(&job).await.ok()?.result.ok()?;
        let names = entries.into_iter().take(NEIGHBOURS_SEARCHED).map(|(name, _)| name);
        let mut near: Vec<_> = names.filter_map(|name| Some((distance(&wanted, &folded(&name))?, name))).collect();
        near.sort();
        let offer = |(_, name): &(usize, String)| text::from_path(directory.join(text::to_path(name)));
        let offers: Vec<_> = near.iter().take(NEIGHBOURS_OFFERED).map(offer).collect();
        if offers.is_empty() { None } else { Some(format!(" Did you mean {}?", offers.join(" or "))) }
    }
}

/// The same for names that differ only in case or in their Unicode form, as those from macOS often do.
fn folded(name: &str) -> String {
    name.nfkc().collect::<String>().to_lowercase()
}

/// How far `name` is from `wanted`, if it is near enough to be a slip or to differ only in its extension.
fn distance(wanted: &str, name: &str) -> Option<usize> {
    const NAME_MAX: usize = 255;
    let stem = |name: &str| PathBuf::from(name).file_stem().map(ToOwned::to_owned);
    let most = (wanted.len() / 3).min(3);
    if name.len() <= NAME_MAX && wanted.len().abs_diff(name.len()) <= most {
        let slips = strsim::osa_distance(wanted, name);
        if slips <= most {
            return Some(slips);
        }
    }
    if stem(wanted) == stem(name) { Some(most + 1) } else { None }
}
