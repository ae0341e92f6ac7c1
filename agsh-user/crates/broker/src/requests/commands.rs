//! Asks a person about each command that `[[programs]]` holds back, and ends the grant of a command that has ended.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::constants::PENDING;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{CapabilityRequest, Exec, KernelDenied};
use agsh_api::verb_spec::Object;
use agsh_base::text;
use agsh_egress::Requester;
use agsh_ipc::batch::Change;
use agsh_jobs::commands::{CommandNews, HeldCommand};
use agsh_jobs::job::Job;
use agsh_policy::{Gate, ProgramRule};
use agsh_stores::request_status::{APPROVED, EXPIRED, REFUSED};
use agsh_sys::clock;
use agsh_verbs::{ANY_ORIGIN, Observation, Refusal};
use tokio::time::{Instant, timeout_at};

use crate::error::ControlError;
use crate::requests::decide::require_status;
use crate::requests::hold::HOLD_TIMEOUT;
use crate::requests::service::Requests;
use crate::run::Run;

/// How long a command waits while nobody is at the run's terminal. An approver may still be at the board.
const UNATTENDED_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

impl Requests {
    /// Returns `request`, with its rights for `command` alone. This function blocks.
    pub(crate) fn for_command(
        &self,
        run: &Run,
        request: CapabilityRequest,
        command: Vec<String>,
    ) -> Result<CapabilityRequest, ControlError> {
        let sealed = &run.record().sealed;
        // An approver must not be given other rights than they have read.
        if self.validate_request(run.record(), &request)?.rights(sealed) != request.rights {
            return Err(ControlError::Conflict(
                "a link has changed since the request was made, so the run must ask again".into(),
            ));
        }
        let request = CapabilityRequest { command, ..request };
        Ok(CapabilityRequest { rights: self.validate_request(run.record(), &request)?.rights(sealed), ..request })
    }

    /// Spawns a task that serves the run's commands until the run ends.
    pub(crate) fn watch_commands(self: &Arc<Self>, run: &Arc<Run>) {
        let (requests, run) = (Arc::clone(self), Arc::clone(run));
        tokio::spawn(async move {
            let mut ended = run.ended.subscribe();
            tokio::select! {
                _ = ended.wait_for(|&ended| ended) => {}
                () = requests.follow_commands(&run) => {}
            }
        });
    }

    async fn follow_commands(self: &Arc<Self>, run: &Arc<Run>) {
        if run.record().sealed.programs.iter().all(|rule| rule.gate == Gate::Open) {
            let _ =
                run.requests.grants.subscribe().wait_for(|grants| grants.iter().any(|grant| !grant.reaches(0))).await;
        }
        run.send_tickets().await;
        let (mut after, mut ended) = (0, Vec::new());
        loop {
            let job = Job::WatchCommands { after, ended: ended.clone() };
            let news = run.context.services.worker.ask::<CommandNews>(&job).await;
            let Some((news, fds)) = news.ok().and_then(|(done, fds)| Some((done.result.ok()?, fds))) else {
                tokio::time::sleep(RETRY_INTERVAL).await;
                continue;
            };
            ended = news.ended;
            self.end_commands(run, &ended).await;
            if let Some(mut held) = news.held {
                after = held.id;
                let origins = &run.context.services.worker.origins;
                let of_thread = |thread| Requester {
                    origin: Some(thread),
                    ..origins.find(thread, clock::since_boot()).unwrap_or_default()
                };
                let requester = held
                    .process
                    .take()
                    .and_then(|process| run.requester_of(process, fds))
                    .or(held.thread.map(of_thread));
                tokio::spawn(Arc::clone(self).decide_command(Arc::clone(run), held, requester.unwrap_or_default()));
            }
        }
    }

    async fn end_commands(&self, run: &Run, serials: &[u32]) {
        for grant in
            run.grants_at(clock::since_boot_nanos()).into_iter().filter(|grant| serials.contains(&grant.serial))
        {
            let _guard = run.requests.write_lock.lock().await;
            if self.enforcer.regrant(run.record().id, Change::End(grant.id.clone())).await.is_ok()
                && let Ok(request) = require_status(run, &grant.id, &[APPROVED])
            {
                let (note, until_unix_nano) = ("its command has ended".into(), clock::now_unix_nano());
                let _ = self
                    .record_request(run, CapabilityRequest { status: EXPIRED.into(), note, until_unix_nano, ..request })
                    .await;
            }
        }
    }

    async fn decide_command(self: Arc<Self>, run: Arc<Run>, held: HeldCommand, requester: Requester) {
        let Some(rule) = run.record().sealed.programs.get(held.rule) else { return };
        let why = match rule.gate {
            Gate::Ask => match Arc::clone(&self).ask_about(&run, &held, rule).await {
                Ok(()) => return,
                Err(why) => why,
            },
            _ => "No approval lifts this rule; do it another way, or leave it to a person.".into(),
        };
        let cited = rule.cite();
        let reason =
            rule.reason.as_ref().map(|reason| format!(" ({})", reason.trim_end_matches('.'))).unwrap_or_default();
        let program = text::clip(held.argv.first().map_or("", String::as_str));
        let refusal = Refusal {
            source: "programs",
            ..Refusal::ungrantable("exec", "exec", program, &cited, &format!("{cited}{reason}. {why}"))
        };
        let Requester { process, call_id, command_pid, origin, .. } = requester;
        let exec = Some(Box::new(logged_exec(held.argv)));
        let denied =
            KernelDenied { process, denial: Some(refusal.clone().into()), quiet: false, call_id, command_pid, exec };
        let _ = self.log.append(vec![run.event(Kind::KernelDenied(denied))]).await;
        let seen = Observation::Denied {
            origin: origin.unwrap_or(ANY_ORIGIN),
            refusal: Box::new(refusal),
            recoverable: false,
        };
        run.context.observe(clock::since_boot(), seen);
        let _ = run.context.services.worker.ask::<()>(&Job::RefuseCommand(held.id)).await;
    }

    /// Returns once the worker no longer holds the command, or else with a sentence that says why it may not start.
    async fn ask_about(self: Arc<Self>, run: &Arc<Run>, held: &HeldCommand, rule: &ProgramRule) -> Result<(), String> {
        let is_attended = run.requests.terminal.receiver_count() > 0;
        let deadline = Instant::now() + if is_attended { HOLD_TIMEOUT } else { UNATTENDED_TIMEOUT };
        let reason = rule.reason.clone().unwrap_or_else(|| "A command is waiting to start.".into());
        loop {
            let asked =
                Arc::clone(&self).ask(Arc::clone(run), Object::new(), held.argv.clone(), reason.clone(), true).await;
            let id = asked.map_err(|error| format!("Nobody could be asked: {error}."))?.id;
            let wait_while = async |status: &str| {
                let has_moved_on =
                    |all: &Vec<CapabilityRequest>| all.iter().all(|it| it.id != id || it.status != status);
                timeout_at(deadline, run.requests.all.subscribe().wait_for(has_moved_on)).await.is_ok()
            };
            let is_decided = wait_while(PENDING).await;
            if run.send_tickets().await.is_some_and(|still_held| !still_held.contains(&held.id)) {
                return Ok(());
            }
            if let Ok(refused) = require_status(run, &id, &[REFUSED]) {
                return Err(format!("A person has refused it. {}", refused.note).trim_end().into());
            }
            // An approval is for one start, which another process may have taken.
            if !is_decided || !wait_while(APPROVED).await {
                return Err(format!(
                    "It takes a person's approval. Once they have run `agsh approve {id}`, start it again."
                ));
            }
        }
    }
}

/// A command can be far longer than an event.
fn logged_exec(argv: Vec<String>) -> Exec {
    const MAX_BYTES: usize = 4 << 10;
    let count = argv.len();
    let mut bytes = 0;
    let fits = |word: &String| {
        bytes += word.len() + 1;
        bytes <= MAX_BYTES
    };
    let command: Vec<_> = argv.into_iter().take_while(fits).collect();
    Exec { truncated: command.len() < count, command, ..Exec::default() }
}
