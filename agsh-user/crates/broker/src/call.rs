//! The path that every verb call takes once its run is known: authorize, check the quotas, log the start, do the work,
//! and log the end.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{CallEnded, CallStarted, Process};
use agsh_api::result_limit::ResultLimit;
use agsh_api::verb_spec::Object;
use agsh_base::error::Error;
use agsh_base::text::clip;
use agsh_egress::Requester;
use agsh_ipc::run::Tier;
use agsh_jobs::changes;
use agsh_redact::CallRedactor;
use agsh_verbs::{Answer, Call, ChangeLabel, Failure, Prepared, Progress, Refusal, StepRunner, registry};
use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::call_quota;
use crate::run::Run;
use crate::switches::Switches;

/// The timeout of a call for which neither its arguments nor the manifest set one.
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(2);
/// How long after its deadline a verb that stops its own work may take to return.
const GRACE_PERIOD: Duration = Duration::from_secs(30);
/// How long a call waits for a checkpoint. The first may have to copy the whole workspace.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_mins(2);

/// The origin of a call: either a client, or a call that makes further calls as its steps.
#[derive(Clone)]
pub(crate) struct Caller {
    run: Arc<Run>,
    switches: Arc<Switches>,
    process: Process,
    pub result_limit: ResultLimit,
    /// As in the call's events.
    pub client: String,
    /// For a step, the id and the deadline of the call that makes it.
    parent: Option<(u64, Instant)>,
}

impl Caller {
    pub(crate) fn new(run: Arc<Run>, switches: Arc<Switches>, process: Process) -> Self {
        Self { run, switches, process, result_limit: ResultLimit::default(), client: String::new(), parent: None }
    }

    /// Makes a call, and returns its id and its untruncated result. If `cancelled` completes first, the work is
    /// abandoned, but the call's end is still logged.
    pub(crate) async fn call(
        &self,
        verb: &str,
        arguments: &Object,
        progress: Progress,
        cancelled: impl Future<Output = ()>,
    ) -> Result<(u64, Answer), Failure> {
        let authorize = async {
            let ready = async {
                self.switches.catch_up(&self.run).await.map_err(withheld)?;
                self.run.context.load_tools(verb).await
            };
            if let Err(failure) = ready.await {
                return call_quota::charge_call(&self.run, verb, true).await.map(|()| Err(failure));
            }
            let entry = self.run.context.authorize(verb)?;
            call_quota::charge_call(&self.run, verb, entry.allowed_at_limit).await?;
            Ok(entry.prepare(&self.run.context, arguments))
        };
        self.call_with(authorize, verb, arguments, progress, cancelled).await
    }

    /// Makes a call that `authorize` checks and prepares. Unless `authorize` returns a refusal, it must have charged
    /// the call to the run's budget.
    async fn call_with(
        &self,
        authorize: impl Future<Output = Result<Result<Prepared, Failure>, Box<Refusal>>>,
        verb: &str,
        arguments: &Object,
        progress: Progress,
        cancelled: impl Future<Output = ()>,
    ) -> Result<(u64, Answer), Failure> {
        let run = &self.run;
        let log = &run.context.services.log;
        let mut cancelled = std::pin::pin!(cancelled);
        run.wait_until_resumed(cancelled.as_mut()).await?;
        let authorized = match run.damage.get() {
            Some(damage) => Err(Failure::Error(damage.clone())),
            None => authorize.await.map_err(Failure::Denied),
        };
        let is_charged = authorized.is_ok();
        let prepared = authorized.flatten();
        let redactor = CallRedactor::new(
            run.record(),
            &run.redaction.key,
            registry::find(verb).map(|entry| entry.logged).unwrap_or_default(),
        );
        let started = CallStarted {
            call_id: run.next_call_id(),
            verb: clip(verb),
            arguments: redactor.arguments(arguments),
            target: prepared.as_ref().map(|prepared| clip(&prepared.target)).unwrap_or_default(),
            process: Some(self.process.clone()),
            parent_call_id: self.parent.map_or(0, |(id, _)| id),
            client: self.client.clone(),
        };
        let ended = call_ended_from(&started);
        let started = run.event(Kind::CallStarted(started));
        // Such a call changes nothing, and its result is held back until both of its events are in the log.
        let only_reads = prepared.as_ref().is_ok_and(|prepared| prepared.only_reads) && !log.is_unwritable();
        let rest = std::pin::pin!(self.perform(verb, prepared, ended, &redactor, progress, cancelled));
        let performed = if only_reads {
            log.append_during(started, rest).await
        } else {
            match log.append(vec![started]).await {
                Ok(()) => Ok(rest.await),
                Err(error) => Err(error),
            }
        };
        performed.unwrap_or_else(|error| {
            run.context.calls.refund(is_charged.into());
            Err(Failure::Error(format!("agsh refused the call, and nothing was done: {error}. Try again later.")))
        })
    }

    /// Does a call's work, and logs its end.
    async fn perform(
        &self,
        verb: &str,
        prepared: Result<Prepared, Failure>,
        mut ended: CallEnded,
        redactor: &CallRedactor<'_>,
        progress: Progress,
        cancelled: impl Future<Output = ()>,
    ) -> Result<(u64, Answer), Failure> {
        let (run, id) = (&self.run, ended.call_id);
        let start = Instant::now();
        let result = match prepared {
            Ok(mut prepared) => {
                let label = prepared.change.take();
                let changes_files = label.is_some();
                let requester =
                    || Requester { process: Some(self.process.clone()), call_id: id, ..Requester::default() };
                let work = async {
                    if let Some(label) = label {
                        self.begin_change(id, verb, label).await;
                    }
                    requester().during(self.work(id, prepared, progress)).await
                };
                let result = tokio::select! {
                    result = work => result,
                    () = cancelled => Err(Failure::Error("the call was cancelled".into())),
                };
                let result = requester().during(self.apply_switches(verb)).await.map_err(withheld).and(result);
                if changes_files {
                    self.end_change(id, result.as_ref().ok()).await;
                }
                result
            }
            Err(failure) => Err(failure),
        };
        let result = result.map_err(|failure| failure.with_advice(&run.context));
        ended.duration_nanos = start.elapsed().as_nanos().try_into().unwrap_or(u64::MAX);
        match &result {
            Ok(answer) => {
                ended.outcome = "ok".into();
                ended.result = redactor.result(&answer.fields);
            }
            Err(Failure::Denied(refusal)) => {
                ended.outcome = "denied".into();
                ended.denial = Some((**refusal).clone().into());
            }
            Err(Failure::Error(message) | Failure::Quoting { message, .. }) => ended.error = clip(message),
        }
        run.context
            .services
            .log
            .append_eventually(run.event(Kind::CallEnded(ended)))
            .await
            .map_err(|error| Failure::Error(format!("the call was made, but its result is withheld: {error}")))?;
        Ok((id, result?))
    }

    /// Throws the switches that a call has set off. That precedes its result, even an error, which can quote data too.
    /// A cancelled call counts, since it may have left data in a file.
    async fn apply_switches(&self, verb: &str) -> Result<(), Error> {
        let record = self.run.record();
        let thrown = record.sealed.switches_that(|switch| switch.is_thrown_by_calling(verb));
        self.switches.throw(&self.run, thrown, "call", verb.into()).await?;
        if record.tier == Tier::Landlock {
            self.switches.catch_up(&self.run).await?;
        }
        Ok(())
    }

    /// Has the recorder of changes take a checkpoint. The call goes on without one, as it must if nothing is recorded.
    async fn checkpoint(&self, request: changes::Request) {
        let _ = tokio::time::timeout(CHECKPOINT_TIMEOUT, self.run.context.ask_recorder(request)).await;
    }

    async fn begin_change(&self, call_id: u64, verb: &str, ChangeLabel { text, path }: ChangeLabel) {
        let run = self.run.record().id.to_string();
        self.checkpoint(changes::Request::CallBegins { run, call_id, verb: verb.into(), text, target: clip(&path) })
            .await;
    }

    async fn end_change(&self, call_id: u64, answer: Option<&Answer>) {
        let job_id = answer.and_then(|answer| answer.fields.get("job_id")?.as_str()).map(String::from);
        self.checkpoint(changes::Request::CallEnds { run: self.run.record().id.to_string(), call_id, job_id }).await;
    }

    async fn work(&self, id: u64, prepared: Prepared, progress: Progress) -> Result<Answer, Failure> {
        let context = Arc::clone(&self.run.context);
        let limit = context.evaluator().sealed().limits.call_timeout_secs.map(Duration::from_secs);
        let timeout = prepared.timeout.into_iter().chain(limit).min().unwrap_or(DEFAULT_TIMEOUT);
        let own_deadline = Instant::now() + timeout;
        let deadline = self.parent.map_or(own_deadline, |(_, parent_deadline)| parent_deadline.min(own_deadline));
        let steps = Box::new(Self { parent: Some((id, deadline)), ..self.clone() });
        let is_step = self.parent.is_some();
        let result_limit = self.result_limit;
        let call = Call { context, id, is_step, result_limit, deadline, progress, steps };
        let hard_deadline = if prepared.handles_deadline { deadline + GRACE_PERIOD } else { deadline };
        if deadline <= Instant::now() && self.parent.is_some() {
            return Err(Failure::Error(
                "the call that made this one has run out of time (limits.call_timeout, or an hour)".into(),
            ));
        }
        tokio::time::timeout_at(hard_deadline, (prepared.work)(call)).await.unwrap_or_else(|_| {
            let rule = if limit == Some(timeout) { " (limits.call_timeout)" } else { "" };
            Err(Failure::Error(format!(
                "the call ran out of its {} s{rule}, and was abandoned; some of it may have taken effect",
                timeout.as_secs()
            )))
        })
    }
}

impl StepRunner for Caller {
    fn step(&self, verb: &str, arguments: Object) -> BoxFuture<'static, Result<Object, Failure>> {
        let caller = self.clone();
        let verb = verb.to_owned();
        spawn_step(|cancelled| async move { caller.call(&verb, &arguments, Progress::default(), cancelled).await })
    }

    fn transform(
        &self,
        name: &'static str,
        arguments: Object,
        work: Prepared,
    ) -> BoxFuture<'static, Result<Object, Failure>> {
        let caller = self.clone();
        spawn_step(|cancelled| async move {
            let authorize = async { call_quota::charge_call(&caller.run, name, true).await.map(|()| Ok(work)) };
            caller.call_with(authorize, name, &arguments, Progress::default(), cancelled).await
        })
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is an argument of `map_err`")]
fn withheld(error: Error) -> Failure {
    Failure::Error(format!("the call has no result: {error}"))
}

/// Runs a step in a task of its own, so that the step's end is logged even if the parent call's future is dropped.
/// Dropping the returned future cancels the step.
fn spawn_step<F>(call: impl FnOnce(WaitForCancellationFutureOwned) -> F) -> BoxFuture<'static, Result<Object, Failure>>
where
    F: Future<Output = Result<(u64, Answer), Failure>> + Send + 'static,
{
    let cancel = CancellationToken::new();
    let guard = cancel.clone().drop_guard();
    let task = tokio::spawn(call(cancel.cancelled_owned()));
    Box::pin(async move {
        let _guard = guard;
        let (_, answer) = task.await.map_err(|error| Failure::Error(error.to_string()))??;
        Ok(answer.fields)
    })
}

/// Builds the end event that matches `started`. Its outcome is "error" until the caller sets another.
pub(crate) fn call_ended_from(started: &CallStarted) -> CallEnded {
    let CallStarted { call_id, verb, target, process, parent_call_id, client, .. } = started.clone();
    CallEnded {
        call_id,
        verb,
        target,
        process,
        parent_call_id,
        client,
        outcome: "error".into(),
        ..CallEnded::default()
    }
}
