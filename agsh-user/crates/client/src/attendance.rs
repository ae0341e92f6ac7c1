//! The thread that brings a run's requests to its terminal, and the answers to the broker.

use std::collections::BTreeMap;
use std::sync::Arc;

use agsh_api::constants::{ANSWER_FOR_RUN, ANSWER_NO, ANSWER_ONCE};
use agsh_api::proto::requests_client::RequestsClient;
use agsh_api::proto::{AnswerRequest, AttendRequest, CapabilityRequest, ListRequestsResponse};
use agsh_base::home::Home;
use agsh_ipc::run::RunId;
use agsh_launch::Companion;
use agsh_launch::prompt::{Answer, Attendance, Question, Questions};
use tokio::sync::{mpsc, oneshot};
use tonic::Streaming;
use tonic::transport::Channel;

use crate::connection;

struct Attendant {
    home: Home,
    run: String,
    questions: Arc<Questions>,
}

/// One connection to the broker, with its lists of pending requests.
type Session = (RequestsClient<Channel>, Streaming<ListRequestsResponse>);

pub(crate) fn start(home: &Home, run: RunId) -> anyhow::Result<Attendance> {
    let questions = Questions::new()?;
    let attendant = Attendant { home: home.clone(), run: run.to_string(), questions: Arc::clone(&questions) };
    let runtime = connection::single_threaded_runtime()?;
    // This is done before the command starts, so that its first connection is held too.
    let session = runtime.block_on(attendant.attend())?;
    let (sender, answers) = mpsc::unbounded_channel();
    let (stop, stopped) = oneshot::channel::<()>();
    let work = async move {
        tokio::select! {
            () = attendant.serve(session, answers) => {}
            _ = stopped => {}
        }
    };
    let reply = move |id, answer| {
        let answer = match answer {
            Answer::Once => ANSWER_ONCE,
            Answer::ForRun => ANSWER_FOR_RUN,
            Answer::No => ANSWER_NO,
        };
        let _ = sender.send(AnswerRequest { id, answer: answer.into() });
    };
    let thread = Companion::start(move || runtime.block_on(work), move || drop(stop))?;
    Ok(Attendance { questions, reply: Box::new(reply), thread })
}

impl Attendant {
    async fn attend(&self) -> anyhow::Result<Session> {
        let mut client = RequestsClient::new(connection::connect_if_running(&self.home).await?);
        let pending = connection::into_result(client.attend(AttendRequest { run_id: self.run.clone() }).await)?;
        Ok((client, pending))
    }

    async fn serve(&self, mut session: Session, mut answers: mpsc::UnboundedReceiver<AnswerRequest>) {
        let mut pending = Vec::new();
        // For each request whose answer failed: how often, and why.
        let mut problems = BTreeMap::<String, (u32, String)>::new();
        loop {
            tokio::select! {
                listed = session.1.message() => if let Ok(Some(listed)) = listed {
                    pending = listed.requests;
                    problems.retain(|id, _| pending.iter().any(|request| request.id == *id));
                } else {
                    self.questions.set(Vec::new());
                    session = connection::reconnect(|| self.attend()).await;
                    continue;
                },
                Some(answer) = answers.recv() => {
                    let id = answer.id.clone();
                    let Err(error) = connection::into_result(session.0.answer(answer).await) else { continue };
                    let (count, problem) = problems.entry(id).or_default();
                    *count += 1;
                    *problem = if *count == 1 { error.to_string() } else { format!("{error} ({count} times)") };
                }
            }
            let question = |request: &CapabilityRequest| Question {
                id: request.id.clone(),
                rights: request.rights.clone(),
                manifest: request.manifest.clone(),
                reason: request.reason.clone(),
                is_held: request.held,
                is_for_a_command: !request.command.is_empty(),
                is_of_descendant: request.run_id != self.run,
                problem: problems.get(&request.id).map(|(_, problem)| problem.clone()),
            };
            self.questions.set(pending.iter().map(question).collect());
        }
    }
}
