//! Reads a run's events for its statement, and has the enforcer sign that.

use agsh_api::proto::event::Kind;
use agsh_api::proto::{AttestRequest, AttestResponse, Event, VerifyRequest};
use agsh_audit::Filter;
use agsh_audit::statement::Statement;
use agsh_base::error::{Context as _, Error};
use agsh_base::text::quoted;
use agsh_ipc::run::RunId;
use agsh_ipc::signing::STATEMENT_TYPE;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::principal::Principal;

const MAX_COMMITS: usize = 10_000;
/// Escaped once more, a statement must still fit one message to the enforcer.
const MAX_STATEMENT_BYTES: usize = 12 << 20;

impl ControlApi {
    pub async fn attest(&self, principal: &Principal, request: AttestRequest) -> Result<AttestResponse, ControlError> {
        let AttestRequest { run_id, commits } = request;
        let is_commit = |id: &String| {
            [40, 64].contains(&id.len()) && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        if commits.len() > MAX_COMMITS || !commits.iter().all(is_commit) {
            return Err(ControlError::Invalid(format!(
                "give up to {MAX_COMMITS} commits, each as its full id in lower case"
            )));
        }
        // A statement is held in memory, as the pages of a stream are.
        let _share = self.0.readers.reserve_stream(principal.uid)?;
        let of_run = Filter { run_id: Some(run_id.clone()), ..principal.event_filter()? };
        self.flush(RunId::parse(&run_id)).await;
        let mut bounds = Vec::new();
        let kinds = vec!["run_started".into(), "run_ended".into()];
        self.visit(principal, Filter { kinds, ..of_run.clone() }, u64::MAX, |event| bounds.push(event)).await?;
        let (start, end) = match &bounds[..] {
            [start, end] => (start, end),
            [Event { kind: Some(Kind::RunStarted(_)), .. }] => {
                return Err(ControlError::Invalid(format!("run {run_id} has not ended yet")));
            }
            _ => return Err(ControlError::NotFound(format!("the log has no start of a run {}", quoted(&run_id)))),
        };
        let mut statement = Statement::new(start, end, commits);
        let starts = Filter {
            from_seq: start.seq + 1,
            uid: Some(start.uid),
            kinds: vec!["run_started".into()],
            ..Filter::default()
        };
        self.visit(principal, starts, end.seq, |event| statement.add_if_descendant(&event)).await?;
        for run_id in statement.runs() {
            let filter = Filter { run_id: Some(run_id), ..of_run.clone() };
            self.visit(principal, filter, end.seq, |event| statement.add(&event)).await?;
        }
        let pruned = self.0.readers.read(principal.uid, |log| Ok(log.last_pruning()?.through_seq)).await?;
        let payload = statement.finish(pruned).to_string();
        if payload.len() > MAX_STATEMENT_BYTES {
            return Err(ControlError::Invalid(format!(
                "the statement would be over {} MiB",
                MAX_STATEMENT_BYTES >> 20
            )));
        }
        let report = self.verify(principal, VerifyRequest::default()).await?;
        if !report.intact {
            return Err(ControlError::Invalid(format!("the log is broken: {}", report.problem)));
        }

        let answer = self
            .0
            .enforcer
            .sign_statement(payload.clone())
            .await
            .map_err(Error::new)
            .context("cannot sign the statement")?;
        let (key_id, signature) = answer.split_once(' ').unwrap_or_default();
        let signature = STANDARD.encode(hex::decode(signature).context("cannot sign the statement")?);
        let signatures = [json!({ "keyid": key_id, "sig": signature })];
        let envelope =
            json!({ "payloadType": STATEMENT_TYPE, "payload": STANDARD.encode(payload), "signatures": signatures });
        Ok(AttestResponse { envelope: envelope.to_string() })
    }

    /// Passes each event up to `through` that matches `filter` to `visit`.
    async fn visit(
        &self,
        principal: &Principal,
        mut filter: Filter,
        through: u64,
        mut visit: impl FnMut(Event),
    ) -> Result<(), ControlError> {
        let through = through.min(*self.0.log.committed().borrow());
        while filter.from_seq <= through {
            let page;
            (page, filter) =
                self.0.readers.read(principal.uid, move |log| Ok((log.page(&mut filter, through)?, filter))).await?;
            page.into_iter().for_each(&mut visit);
        }
        Ok(())
    }
}
