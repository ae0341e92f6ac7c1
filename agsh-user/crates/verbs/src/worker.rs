//! Runs a call's job in the run's worker, and turns the worker's errors into failures that an agent can act on.

use std::path::PathBuf;
use std::time::Duration;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_egress::Requester;
use agsh_jobs::changes;
use agsh_jobs::details::Listing;
use agsh_jobs::job::{self, Done, Job};
use serde::de::DeserializeOwned;
use unicode_normalization::UnicodeNormalization as _;

use crate::context::{Call, Context};
use crate::failure::Failure;
use crate::observation::{JobOrigin, Observation};
use crate::refusal::Refusal;

/// When a file is missing, this many entries of its directory are searched for similar names.
const MAX_NAMES_SEARCHED: usize = 5000;
const MAX_SUGGESTIONS: usize = 3;
/// The worker reads the page tables of every process, which takes about 10 ms for each GiB that one maps.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(5);

/// A finished job's result, and the origin that identifies its observations.
pub(crate) struct JobOutcome<T> {
    pub value: T,
    pub job_origin: JobOrigin,
}

impl Context {
    /// Asks the worker how many bytes of memory the run's processes hold. Returns `None` if it does not answer in time.
    pub async fn measure_memory(&self) -> Option<u64> {
        let answer = tokio::time::timeout(MEASURE_TIMEOUT, self.services.worker.ask(&Job::MeasureMemory)).await;
        answer.ok()?.ok()?.0.result.ok()?
    }

    /// Sends a request to the recorder of changes, which is in the caller of this run or of its topmost ancestor.
    pub async fn ask_recorder(&self, request: changes::Request) -> Result<changes::Reply, Failure> {
        let (done, _) =
            self.services.top_worker.ask(&Job::Changes(request)).await.map_err(|error| unanswered(&error))?;
        done.result.map_err(|failure| Failure::Error(text::clip(&failure.message)))
    }
}

fn unanswered(error: &std::io::Error) -> Failure {
    Failure::Error(format!("the run's worker did not answer: {error}"))
}

impl Call {
    /// Runs `job` in the worker. Dropping the future cancels the job.
    pub(crate) async fn run_job<T: DeserializeOwned>(&self, job: &Job) -> Result<JobOutcome<T>, Failure> {
        let since = Context::now();
        let Done { origin, result } = self.exchange::<T>(job).await.map_err(|error| unanswered(&error))?;
        let job_origin = JobOrigin { origin, since };
        if matches!(job, Job::Start(_) | Job::StartWithEnv(_)) && result.is_ok() {
            self.note_background_job(job_origin);
        }
        match result {
            Ok(value) => Ok(JobOutcome { value, job_origin }),
            Err(failure) => Err(self.explain(job_origin, failure).await),
        }
    }

    /// Makes the events of a program that outlasts this call name it too.
    pub(crate) fn note_background_job(&self, JobOrigin { origin, since }: JobOrigin) {
        self.services.worker.origins.add_job(origin, since, self.id);
    }

    async fn exchange<T: DeserializeOwned>(&self, job: &Job) -> std::io::Result<Done<T>> {
        let on_progress = |message: &str| self.report_progress(|| text::clip(message));
        Ok(self.services.worker.exchange(job, Some(Requester::current()), on_progress).await?.0)
    }

    async fn explain(&self, job_origin: JobOrigin, failure: job::Failure) -> Failure {
        let job::Failure { mut message, refused, missing } = failure;
        if let Some((path, need)) = refused
            && let Some(refusal) = self.refusal(job_origin, text::to_path(&path), Rights(need)).await
        {
            return refusal.into();
        }
        if let Some(missing) = missing {
            message += &self.suggest_similar_names(text::to_path(&missing)).await.unwrap_or_default();
        }
        Failure::Error(message)
    }

    /// Finds the rule that denied a job access to `path`. The kernel's event is preferred, because it names the exact
    /// file. Without one, the rules are evaluated here. Returns `None` if they allow the access, which means that the
    /// file's own permissions denied it.
    async fn refusal(&self, job_origin: JobOrigin, path: PathBuf, need: Rights) -> Option<Refusal> {
        // A job continues after some denials, so the last one is the one that stopped it.
        let reported = self.observed(job_origin).await.into_iter().rev().find_map(|observation| match observation {
            Observation::Denied { origin, refusal, recoverable: false } if origin == job_origin.origin => {
                Some(*refusal)
            }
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

    /// Returns a sentence that suggests the names most similar to `missing`, if the run may list its directory.
    async fn suggest_similar_names(&self, missing: PathBuf) -> Option<String> {
        let directory = missing.parent()?;
        let requested = normalize_name(&text::from_path(missing.file_name()?));
        if !self.decide(directory.into(), Rights::READ).allowed {
            return None;
        }
        let job = Job::ListDir { path: text::from_path(directory), max_entries: MAX_NAMES_SEARCHED };
        let Listing { entries, .. } = self.exchange(&job).await.ok()?.result.ok()?;
        let names = entries.into_iter().take(MAX_NAMES_SEARCHED).map(|(name, _)| name);
        let mut similar: Vec<_> =
            names.filter_map(|name| Some((distance(&requested, &normalize_name(&name))?, name))).collect();
        similar.sort();
        let to_path = |(_, name): &(usize, String)| text::from_path(directory.join(text::to_path(name)));
        let suggestions: Vec<_> = similar.iter().take(MAX_SUGGESTIONS).map(to_path).collect();
        if suggestions.is_empty() { None } else { Some(format!(" Did you mean {}?", suggestions.join(" or "))) }
    }
}

/// Normalizes case and Unicode form. Names created on macOS often differ only in those.
fn normalize_name(name: &str) -> String {
    name.nfkc().collect::<String>().to_lowercase()
}

/// Returns the edit distance from `requested` to `name`, if it is small enough to be a typo. A name that differs only
/// in its extension ranks just behind all typos.
fn distance(requested: &str, name: &str) -> Option<usize> {
    const NAME_MAX: usize = 255;
    let stem = |name: &str| PathBuf::from(name).file_stem().map(ToOwned::to_owned);
    let max_edits = (requested.len() / 3).min(3);
    if name.len() <= NAME_MAX && requested.len().abs_diff(name.len()) <= max_edits {
        let edits = strsim::osa_distance(requested, name);
        if edits <= max_edits {
            return Some(edits);
        }
    }
    if stem(requested) == stem(name) { Some(max_edits + 1) } else { None }
}
