//! One turn of a chat: a run of the agent loop, and the events that the user sees of it. Both chat routes use this.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agsh_api::chat_step::Step;
use agsh_api::constants::PENDING;
use agsh_api::proto::{ApproveRequest, CapabilityRequest};
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_base::text::quoted;
use agsh_broker::{ChatSession, ControlApi, ControlError, EventStream, Principal, Scope};
use agsh_ipc::run::RunId;
use agsh_ipc::unattended::Report;
use agsh_sys::clock;
use serde_json::Value;
use tokio::sync::mpsc;

use crate::chat::parked::ParkedChats;

/// How long a run waits for the user to answer an interrupt.
const INTERRUPT_TIMEOUT: Duration = Duration::from_mins(15);

pub(crate) enum Turn {
    /// Starts a run with the conversation so far, in OpenAI's message format.
    New(Vec<Value>),
    /// Resumes a run that waits at an interrupt. If `approved` is `None`, the run continues with no decision from this
    /// user. `Some(false)` also revokes a grant that was approved elsewhere.
    Resume { request_id: String, approved: Option<bool>, seconds: u64 },
}

pub(crate) enum TurnEvent {
    Started(RunId),
    /// A step of the agent loop. [`Step::Asked`] is reported as [`Self::Interrupt`] instead.
    Step(Step),
    /// The agent has requested rights. This ends the turn, and the run waits to be resumed.
    Interrupt {
        request: Box<CapabilityRequest>,
        call_id: String,
        expires_unix_nano: i64,
    },
}

struct Session {
    chat: ChatSession,
    run: Option<RunId>,
    began: Instant,
}

/// The chats of one listener that wait at an interrupt.
#[derive(Clone, Default)]
pub(crate) struct Chats(Arc<Mutex<ParkedChats<Session>>>);

type Sink = mpsc::Sender<Result<TurnEvent, ControlError>>;

impl Chats {
    /// Starts or resumes a run, and returns the turn's events. The run ends if the stream is dropped or the principal's
    /// token stops being valid.
    pub(crate) async fn take_turn(
        &self,
        control: &ControlApi,
        principal: &Principal,
        turn: Turn,
    ) -> Result<EventStream<TurnEvent>, ControlError> {
        principal.require_scope(Scope::Chat)?;
        let session = match turn {
            Turn::New(messages) => self.begin(control, principal, messages).await?,
            Turn::Resume { request_id, approved, seconds } => {
                self.resume(control, principal, request_id, approved, seconds).await?
            }
        };
        let chats = self.clone();
        let own_control = control.clone();
        let own_principal = principal.clone();
        control.stream(principal, async move |sink| {
            let last = chats.forward_events(&own_control, own_principal, session, &sink).await;
            let _ = sink.send(Ok(last)).await;
            Ok(())
        })
    }

    /// Starts a run. There is no way to detect that a user has abandoned an interrupt, so at the limit on chats their
    /// oldest parked chat is evicted.
    async fn begin(
        &self,
        control: &ControlApi,
        principal: &Principal,
        messages: Vec<Value>,
    ) -> Result<Session, ControlError> {
        let conversation = format!("{}\n", Value::from(messages));
        let started = match control.start_chat(principal, conversation.clone()).await {
            Err(ControlError::Exhausted(_)) if lock(&self.0).remove_oldest(&principal.name) => {
                control.start_chat(principal, conversation).await
            }
            other => other,
        };
        Ok(Session { chat: started?, run: None, began: Instant::now() })
    }

    /// Applies the user's decision and resumes the parked run. If the decision is rejected, the run stays parked.
    async fn resume(
        &self,
        control: &ControlApi,
        principal: &Principal,
        id: String,
        approved: Option<bool>,
        seconds: u64,
    ) -> Result<Session, ControlError> {
        let key = (principal.name.clone(), id.clone());
        let gone = || ControlError::NotFound(format!("no chat of yours waits at {}; send a new message", quoted(&id)));
        let run = lock(&self.0).get(&key).and_then(|session| session.run).ok_or_else(gone)?;
        let request = control.request_of_run(run, &id).ok_or_else(gone)?;
        let CapabilityRequest { status, note, .. } = match approved {
            Some(true) if request.status == PENDING => {
                control
                    .approve(principal, ApproveRequest { id: id.clone(), seconds, ..ApproveRequest::default() })
                    .await?
            }
            Some(false) => control.decline(principal, run, &id).await?,
            _ => request,
        };
        let mut session = lock(&self.0).take(&key).ok_or_else(gone)?;
        let message = if status == PENDING {
            "Nobody has approved the request. Go on without it.".into()
        } else {
            format!("The request is now {status}. {note}")
        };
        session.chat.launcher.send(&format!("{}\n", text::printable(message.trim_end()))).await?;
        Ok(session)
    }

    /// Sends the turn's events to `sink`, except for the last. Returns that one when the run ends or is parked.
    async fn forward_events(
        &self,
        control: &ControlApi,
        principal: Principal,
        mut session: Session,
        sink: &Sink,
    ) -> TurnEvent {
        let emit = async |event| {
            let _ = sink.send(Ok(event)).await;
        };
        let failed = |message: String| Step::Failed { code: "run_failed".into(), message };
        if let Some(run) = session.run {
            emit(TurnEvent::Started(run)).await;
        }
        let mut last = None;
        let mut last_stderr = String::new();
        loop {
            match session.chat.launcher.recv().await {
                Report::Started(run) => {
                    session.run = Some(run);
                    emit(TurnEvent::Started(run)).await;
                }
                Report::Stdout(line) => match serde_json::from_str(&line) {
                    Ok(step @ (Step::Answer { .. } | Step::Failed { .. })) => last = Some(step),
                    Ok(Step::Asked { request_id, call_id }) => {
                        let Some(request) = session.run.and_then(|run| control.request_of_run(run, &request_id)) else {
                            return TurnEvent::Step(failed("the run waits for a request that it has not made".into()));
                        };
                        let expires_unix_nano = self.park(control, principal, request_id, session);
                        return TurnEvent::Interrupt { request: Box::new(request), call_id, expires_unix_nano };
                    }
                    Ok(step) => emit(TurnEvent::Step(step)).await,
                    Err(_) => return TurnEvent::Step(failed("the run said more at once than a chat can carry".into())),
                },
                Report::Stderr(line) => last_stderr = format!(": {}", text::clip(line.trim())),
                Report::Ended(code) => {
                    return TurnEvent::Step(
                        last.unwrap_or_else(|| failed(format!("the run ended with status {code}{last_stderr}"))),
                    );
                }
                Report::Failed(message) => return TurnEvent::Step(failed(message)),
                Report::Watching | Report::Changed(_) => {}
            }
        }
    }

    /// Keeps `session` until it is resumed, [`INTERRUPT_TIMEOUT`] passes, or the principal's token stops being valid.
    /// Returns the time of the timeout, in Unix nanoseconds.
    fn park(&self, control: &ControlApi, principal: Principal, request_id: String, session: Session) -> i64 {
        let chats = self.clone();
        let control = control.clone();
        let began = session.began;
        let ticket = lock(&self.0).add((principal.name.clone(), request_id), session, began);
        tokio::spawn(async move {
            let _ = tokio::time::timeout(INTERRUPT_TIMEOUT, control.wait_until_rights_end(&principal)).await;
            lock(&chats.0).remove(ticket);
        });
        clock::now_unix_nano().saturating_add(INTERRUPT_TIMEOUT.as_nanos().try_into().unwrap_or(0))
    }
}
