//! Streams the log to clients of the human door. A user sees their own events, and an auditor sees all.

use std::sync::Arc;
use std::task::{Poll, ready};

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, OcsfEvent, TailRequest, VerifyRequest, VerifyResponse};
use agsh_audit::{Filter, Follower, Mapper, PublicKey};
use agsh_base::error::Context as _;
use agsh_base::output;
use agsh_base::text::quoted;
use agsh_ipc::run::RunId;
use tokio::sync::mpsc;
use tokio_stream::StreamExt as _;
use tokio_stream::wrappers::ReceiverStream;

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::log_readers::{EventStream, StreamSender};
use crate::principal::{Principal, Scope, uid_of};
use crate::signing;

/// No run has more labels, and no event a longer target.
const MAX_LABELS: usize = 64;
const MAX_TARGET_BYTES: usize = 16 << 10;

impl ControlApi {
    pub async fn tail(&self, principal: &Principal, request: TailRequest) -> Result<EventStream<Event>, ControlError> {
        self.tail_as(principal, request, |event| event).await
    }

    pub async fn tail_ocsf(
        &self,
        principal: &Principal,
        request: TailRequest,
    ) -> Result<EventStream<OcsfEvent>, ControlError> {
        let mapper = Arc::new(Mapper::default());
        // Serializing a JSON value cannot fail.
        let json = move |event: &Event| output::json(&mapper.map(event)).unwrap_or_default();
        self.tail_as(principal, request, move |event| OcsfEvent { seq: event.seq, json: json(&event) }).await
    }

    async fn tail_as<T: Send + 'static>(
        &self,
        principal: &Principal,
        request: TailRequest,
        convert: impl Fn(Event) -> T + Clone + Send + Sync + 'static,
    ) -> Result<EventStream<T>, ControlError> {
        let follow = request.follow;
        let filter = filter_for(principal, request)?;
        self.flush(filter.run_id.as_deref().and_then(RunId::parse)).await;
        // The enforcer's and the broker's own events are as current as the kernel's, for whoever reads all runs.
        if filter.run_id.is_none() && filter.uid.is_none_or(|uid| uid == 0) && !self.0.log.is_unwritable() {
            let _ = self.0.policy_watch.check(&self.0.home, &self.0.log).await;
            let _ = signing::sign_if_due(&self.0).await;
        }
        self.stream_events(principal, filter, follow, move |event| [Some(convert(event))])
    }

    /// Streams the items that `to_items` makes of each event that passes `filter`. Events are fetched a page at a time,
    /// so that one write to the client carries many.
    pub(crate) fn stream_events<T: Send + 'static, const N: usize>(
        &self,
        principal: &Principal,
        filter: Filter,
        follow: bool,
        to_items: impl Fn(Event) -> [Option<T>; N] + Clone + Send + Sync + 'static,
    ) -> Result<EventStream<T>, ControlError> {
        let control = self.clone();
        let uid = principal.uid;
        let pages =
            self.spawn_producer(principal, async move |client| control.send_pages(uid, &client, filter, follow).await)?;
        let items = move |page: Result<Vec<Event>, _>| {
            let (events, error) = match page {
                Ok(events) => (events, None),
                Err(error) => (Vec::new(), Some(Err(error))),
            };
            futures_util::stream::iter(events.into_iter().flat_map(to_items.clone()).flatten().map(Ok).chain(error))
        };
        Ok(self.until_lapsed(principal, Box::pin(futures_util::StreamExt::flat_map(pages, items))))
    }

    /// Waits until what the kernel has reported so far is logged, unless the log is unwritable. Without `run`, the
    /// enforcer reads the counters of every live run.
    pub(crate) async fn flush(&self, run: Option<RunId>) {
        if !self.0.log.is_unwritable() {
            self.0.enforcer.flush(run).await;
        }
    }

    pub async fn verify(&self, principal: &Principal, request: VerifyRequest) -> Result<VerifyResponse, ControlError> {
        principal.require_scope(Scope::EventsRead)?;
        let mut hash = [0; 32];
        let is_given = request.expected_seq != 0 || !request.expected_hash.is_empty();
        if is_given && (request.expected_seq == 0 || hex::decode_to_slice(&request.expected_hash, &mut hash).is_err()) {
            return Err(ControlError::Invalid("give expected_seq with expected_hash, which has 64 hex digits".into()));
        }
        let key = Some(request.public_key).filter(|key| !key.is_empty());
        let key = key.or_else(|| std::fs::read_to_string(self.0.home.public_key()).ok());
        let key = key.as_deref().map(PublicKey::parse).transpose().map_err(|why| ControlError::Invalid(why.into()))?;
        // A new signature names the last one, and so shows if that has been removed.
        let _ = signing::sign(&self.0).await;
        self.0.readers.verify(is_given.then_some((request.expected_seq, hash)), key).await
    }

    /// Streams what `produce` sends, for as long as the client stays connected and the principal's token is valid.
    pub fn stream<T: Send + 'static, F: Future<Output = Result<(), ControlError>> + Send + 'static>(
        &self,
        principal: &Principal,
        produce: impl FnOnce(StreamSender<T>) -> F,
    ) -> Result<EventStream<T>, ControlError> {
        Ok(self.until_lapsed(principal, self.spawn_producer(principal, produce)?))
    }

    /// Checks the token before each item, so that items queued for a slow client are dropped when it loses its rights.
    fn until_lapsed<T: Send + 'static>(&self, principal: &Principal, stream: EventStream<T>) -> EventStream<T> {
        let control = self.clone();
        let principal = principal.clone();
        let mut stream = Some(stream);
        // Without `unconstrained`, a task that has spent tokio's cooperative budget would miss a revocation, yet go on
        // sending the rest of a page.
        let mut lapsed =
            Box::pin(tokio::task::unconstrained(async move { control.wait_until_rights_end(&principal).await }));
        Box::pin(futures_util::stream::poll_fn(move |task| {
            let Some(items) = &mut stream else { return Poll::Ready(None) };
            let item = match lapsed.as_mut().poll(task) {
                Poll::Ready(why) => Some(Err(why)),
                Poll::Pending => ready!(items.as_mut().poll_next(task)),
            };
            if !matches!(item, Some(Ok(_))) {
                stream = None;
            }
            Poll::Ready(item)
        }))
    }

    /// Runs `produce` in a task of its own, so that it stops when the token ends even if the client is not reading.
    fn spawn_producer<T: Send + 'static, F: Future<Output = Result<(), ControlError>> + Send + 'static>(
        &self,
        principal: &Principal,
        produce: impl FnOnce(StreamSender<T>) -> F,
    ) -> Result<EventStream<T>, ControlError> {
        let share = self.0.readers.reserve_stream(principal.uid)?;
        let (client, items) = mpsc::channel(1);
        let work = produce(client.clone());
        let control = self.clone();
        let principal = principal.clone();
        tokio::spawn(async move {
            let result = tokio::select! {
                biased;
                why = control.wait_until_rights_end(&principal) => Err(why),
                () = client.closed() => Ok(()),
                result = work => result,
            };
            if let Err(error) = result {
                let _ = client.send(Err(error)).await;
            }
        });
        Ok(Box::pin(ReceiverStream::new(items).map(move |item| {
            let _held_until_dropped = &share;
            item
        })))
    }

    /// Sends pages of events and, with `follow`, goes on as new ones are committed. Old and new events are both read
    /// from the database, so there is no switch-over at which one could be missed or repeated.
    async fn send_pages(
        &self,
        uid: u32,
        client: &StreamSender<Vec<Event>>,
        filter: Filter,
        follow: bool,
    ) -> Result<(), ControlError> {
        let mut committed = self.0.log.committed();
        let mut follower = Follower::new(filter);
        loop {
            let through = *committed.borrow_and_update();
            while !follower.has_read(through) {
                let page;
                (page, follower) =
                    self.0.readers.read(uid, move |log| Ok((follower.page(log, through)?, follower))).await?;
                client.send(Ok(page)).await.context("cannot send events")?;
            }
            if !follow {
                return Ok(());
            }
            committed.changed().await.context("cannot follow the log")?;
        }
    }
}

fn filter_for(principal: &Principal, request: TailRequest) -> Result<Filter, ControlError> {
    let TailRequest { from_seq, run_id, kinds, since_unix_nano, until_unix_nano, user, labels, target, denied, .. } =
        request;
    let visible = principal.event_filter()?.uid;
    if labels.len() > MAX_LABELS || target.len() > MAX_TARGET_BYTES {
        return Err(ControlError::Invalid(format!(
            "a filter may have {MAX_LABELS} labels, and a target of {MAX_TARGET_BYTES} bytes"
        )));
    }
    let named = if user.is_empty() { None } else { Some(uid_of(&user)?) };
    if named.is_some() && visible.is_some() && named != visible {
        return Err(ControlError::Denied("only root and auditors read another user's events".into()));
    }
    let until = if until_unix_nano == 0 { i64::MAX } else { until_unix_nano };
    let trimmed = target.trim_end_matches('/');
    Ok(Filter {
        from_seq,
        run_id: Some(run_id).filter(|id| !id.is_empty()),
        uid: visible.or(named),
        kinds: validate_kinds(kinds)?,
        time: (since_unix_nano != 0 || until_unix_nano != 0).then_some(since_unix_nano..until),
        labels,
        target: Some(if trimmed.is_empty() { &target } else { trimmed }.to_owned()).filter(|target| !target.is_empty()),
        denied,
    })
}

fn validate_kinds(mut kinds: Vec<String>) -> Result<Vec<String>, ControlError> {
    if let Some(unknown) = kinds.iter().find(|kind| !Kind::NAMES.contains(&kind.as_str())) {
        let unknown = quoted(unknown);
        let names = Kind::NAMES.join(", ");
        return Err(ControlError::Invalid(format!("{unknown} is not a kind of event; the kinds are {names}")));
    }
    kinds.sort();
    kinds.dedup();
    Ok(kinds)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log_entry::user_event;
    use crate::principal::RemotePeer;
    use agsh_api::proto::{IssueTokenRequest, RunEnded};
    use agsh_base::home::Home;

    #[tokio::test]
    async fn what_is_queued_for_a_stalled_client_is_dropped_when_its_token_is_revoked() {
        let directory = tempfile::TempDir::new().unwrap();
        let home = Home::at(directory.path());
        std::fs::create_dir(&home.state).unwrap();
        let (control, log) = ControlApi::standalone(&home).unwrap();
        let uid = nix::unistd::geteuid().as_raw();
        let owner = Principal { uid, ..Principal::default() };
        let remote_peer = RemotePeer { address: ([127, 0, 0, 1], 1).into(), denial_reason: None };
        log.append(vec![user_event(uid, Kind::RunEnded(RunEnded::default())); 1000]).await.unwrap();
        for is_revoked in [false, true] {
            let issued = control.issue_token(&owner, IssueTokenRequest::default()).await.unwrap();
            let holder = control.authenticate_token(&remote_peer, &issued.secret).await.unwrap();
            let request = TailRequest { kinds: vec!["run_ended".into()], ..TailRequest::default() };
            let mut stream = control.tail(&holder, request).await.unwrap().map(|event| event.map(|event| event.seq));
            assert_eq!(stream.next().await, Some(Ok(1)));
            let expected: Vec<_> = if is_revoked {
                control.revoke_token(&owner, &issued.token.unwrap().id).await.unwrap();
                let why = "this token is revoked; `agsh identity token` issues one";
                vec![Err(ControlError::Unauthenticated(why.into()))]
            } else {
                (2..=1000).map(Ok).collect()
            };
            assert_eq!(stream.collect::<Vec<_>>().await, expected);
        }
    }
}
