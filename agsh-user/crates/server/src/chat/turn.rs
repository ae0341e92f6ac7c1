//! One turn of a chat: a run of the loop, and what a person hears of it. Both of the human door's routes show this.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agsh_api::chat_step::Step;
use agsh_api::constants::PENDING;
use agsh_api::proto::{ApproveRequest, CapabilityRequest};
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_broker::control::quoted;
use agsh_broker::{ChatSession, ControlApi, ControlError, EventStream, Principal, Scope};
use agsh_ipc::run::RunId;
use agsh_ipc::unattended::Report;
use agsh_sys::clock;
use serde_json::Value;
use tokio::sync::mpsc;

use crate::chat::waiting::Waiting;

/// How long a run waits for the person to come back to an interrupt.
const PATIENCE: Duration = Duration::from_mins(15);

pub(crate) enum Turn {
    /// The conversation so far, in OpenAI's form.
    New(Vec<Value>),
    /// With no `approved`, the person decides nothing and the run goes on. `false` also ends a grant made elsewhere.
    Resume { request_id: String, approved: Option<bool>, seconds: u64 },
}

pub(crate) enum Happening {
    Started(RunId),
    /// Never [`Step::Asked`].
    Step(Step),
    /// It ends the turn, and the run waits.
    Interrupt {
        request: Box<CapabilityRequest>,
        call_id: String,
        expires_unix_nano: i64,
    },
}

struct Session {
    talk: ChatSession,
    run: Option<RunId>,
    began: Instant,
}

#[derive(Clone, Default)]
pub(crate) struct Chats(Arc<Mutex<Waiting<Session>>>);

type Sink = mpsc::Sender<Result<Happening, ControlError>>;

impl Chats {
    /// Dropping the feed ends the run, as does the end of the person's token.
    pub(crate) async fn take_turn(
        &self,
        control: &ControlApi,
        person: &Principal,
        turn: Turn,
    ) -> Result<EventStream<Happening>, ControlError> {
        person.needs(Scope::Chat)?;
        let session = match turn {
            Turn::New(messages) => self.begin(control, person, messages).await?,
            Turn::Resume { request_id, approved, seconds } => {
                self.resume(control, person, request_id, approved, seconds).await?
            }
        };
        let chats = self.clone();
        let own = control.clone();
        let who = person.clone();
        control.stream(person, async move |sink| {
            let last = chats.follow(&own, who, session, &sink).await;
            let _ = sink.send(Ok(last)).await;
            Ok(())
        })
    }

    /// Nothing tells that a person has walked away from an interrupt, so their oldest makes room if need be.
    async fn begin(
        &self,
        control: &ControlApi,
        person: &Principal,
        messages: Vec<Value>,
    ) -> Result<Session, ControlError> {
        let opening = format!("{}\n", Value::from(messages));
        let talk = match control.talk(person, opening.clone()).await {
            Err(ControlError::Exhausted(_)) if lock(&self.0).give_up_oldest(&person.name) => {
                control.talk(person, opening).await
            }
            talk => talk,
        };
        Ok(Session { talk: talk?, run: None, began: Instant::now() })
    }

    /// A decision that is refused leaves the run waiting.
    async fn resume(
        &self,
        control: &ControlApi,
        person: &Principal,
        id: String,
        approved: Option<bool>,
        seconds: u64,
    ) -> Result<Session, ControlError> {
        let key = (person.name.clone(), id.clone());
        let gone = || ControlError::NotFound(format!("no chat of yours waits at {}; send a new message", quoted(&id)));
        let run = lock(&self.0).get(&key).and_then(|session| session.run).ok_or_else(gone)?;
        let request = control.request_of(run, &id).ok_or_else(gone)?;
        let CapabilityRequest { status, note, .. } = match approved {
            Some(true) if request.status == PENDING => {
                control.approve(person, ApproveRequest { id: id.clone(), seconds, ..ApproveRequest::default() }).await?
            }
            Some(false) => control.decline(person, run, &id).await?,
            _ => request,
        };
        let mut session = lock(&self.0).take(&key).ok_or_else(gone)?;
        let word = if status == PENDING {
            "Nobody has approved the request. Go on without it.".into()
        } else {
            format!("The request is now {status}. {note}")
        };
        session.talk.deputy.tell(&format!("{}\n", text::printable(word.trim_end()))).await?;
        Ok(session)
    }

    /// Sends all that happens but the last, which it returns once the run is over or waits.
    async fn follow(&self, control: &ControlApi, who: Principal, mut session: Session, sink: &Sink) -> Happening {
        let tell = async |happening| {
            let _ = sink.send(Ok(happening)).await;
        };
        let failed = |message: String| Step::Failed { code: "run_failed".into(), message };
        if let Some(run) = session.run {
            tell(Happening::Started(run)).await;
        }
        let mut last = None;
        let mut complaint = String::new();
        loop {
            match session.talk.deputy.hear().await {
                Report::Started(run) => {
                    session.run = Some(run);
                    tell(Happening::Started(run)).await;
                }
                Report::Out(line) => match serde_json::from_str(&line) {
                    Ok(step @ (Step::Answer { .. } | Step::Failed { .. })) => last = Some(step),
                    Ok(Step::Asked { request_id, call_id }) => {
                        let Some(request) = session.run.and_then(|run| control.request_of(run, &request_id)) else {
                            return Happening::Step(failed("the run waits for a request that it has not made".into()));
                        };
                        let expires_unix_nano = self.park(control, who, request_id, session);
                        return Happening::Interrupt { request: Box::new(request), call_id, expires_unix_nano };
                    }
                    Ok(step) => tell(Happening::Step(step)).await,
                    Err(_) => return Happening::Step(failed("the run said more at once than a chat can carry".into())),
                },
                Report::Err(line) => complaint = format!(": {}", text::clip(line.trim())),
                Report::Ended(code) => {
                    return Happening::Step(
                        last.unwrap_or_else(|| failed(format!("the run ended with status {code}{complaint}"))),
                    );
                }
                Report::Failed(message) => return Happening::Step(failed(message)),
                Report::Watching | Report::Changed(_) => {}
            }
        }
    }

    /// Returns when it will be given up.
    fn park(&self, control: &ControlApi, who: Principal, request_id: String, session: Session) -> i64 {
        let chats = self.clone();
        let control = control.clone();
        let began = session.began;
        let ticket = lock(&self.0).add((who.name.clone(), request_id), session, began);
        tokio::spawn(async move {
            let _ = tokio::time::timeout(PATIENCE, control.lapsed(&who)).await;
            lock(&chats.0).give_up(ticket);
        });
        clock::now_unix_nano().saturating_add(PATIENCE.as_nanos().try_into().unwrap_or(0))
    }
}
