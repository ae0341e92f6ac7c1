//! Decides when to retry a request to a model server, and when to give up on the server.

use std::time::Duration;

use hyper::Response;
use hyper::header::{HeaderMap, RETRY_AFTER};

use crate::request::{Body, Fault};

const MAX_RETRIES: u32 = 3;
/// The delay before the first retry. It doubles with each retry, unless the server requests a delay.
const INITIAL_BACKOFF: Duration = Duration::from_millis(250);
/// The limit on all delays of one request together. Clients give up after a few minutes.
const MAX_TOTAL_BACKOFF: Duration = Duration::from_mins(1);
/// How long the fallback replaces an unavailable server, unless that server requested a longer delay.
const MIN_COOLDOWN: Duration = Duration::from_secs(30);
const MAX_COOLDOWN: Duration = Duration::from_hours(1);

pub(crate) struct FinalAnswer {
    pub answer: Result<Response<Body>, Fault>,
    /// If the server is unavailable, how long to avoid it.
    pub cooldown: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct Attempts {
    retries: u32,
    waited: Duration,
}

impl Attempts {
    /// Returns `Ok` if `answer` is final, or `Err` with the delay before the next attempt.
    pub(crate) fn evaluate(&mut self, answer: Result<Response<Body>, Fault>) -> Result<FinalAnswer, Duration> {
        let (may_retry, requested) = match &answer {
            Ok(response) if matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504 | 529) => {
                let headers = response.headers();
                (headers.get("x-should-retry").is_none_or(|value| value != "false"), requested_delay(headers))
            }
            Err(Fault::Failed(_) | Fault::Unknown(_)) => (true, None),
            // The attempt has already taken the whole timeout, so do not retry.
            Err(Fault::TimedOut(_)) => (false, None),
            _ => return Ok(FinalAnswer { answer, cooldown: None }),
        };
        let delay = requested.unwrap_or(INITIAL_BACKOFF * 2_u32.pow(self.retries));
        self.retries += 1;
        self.waited = self.waited.saturating_add(delay);
        if may_retry && self.retries <= MAX_RETRIES && self.waited <= MAX_TOTAL_BACKOFF {
            return Err(delay);
        }
        Ok(FinalAnswer { answer, cooldown: Some(delay.clamp(MIN_COOLDOWN, MAX_COOLDOWN)) })
    }
}

fn requested_delay(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let seconds = |name, unit: f64| Duration::try_from_secs_f64(text(name)?.parse::<f64>().ok()? * unit).ok();
    let date = || {
        let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text(RETRY_AFTER.as_str())?).ok()?;
        Some(time.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default())
    };
    seconds("retry-after-ms", 0.001).or_else(|| seconds(RETRY_AFTER.as_str(), 1.0)).or_else(date)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the retry delays in milliseconds and the cooldown in seconds, for a server that always gives this
    /// response.
    fn retry_schedule(status: u16, headers: &[(&str, &str)]) -> (Vec<u128>, Option<u64>) {
        let mut attempts = Attempts::default();
        let mut delays = Vec::new();
        loop {
            let response =
                headers.iter().fold(Response::builder().status(status), |it, (name, value)| it.header(*name, *value));
            match attempts.evaluate(Ok(response.body(Body::default()).unwrap())) {
                Ok(last) => return (delays, last.cooldown.map(|cooldown| cooldown.as_secs())),
                Err(delay) => delays.push(delay.as_millis()),
            }
        }
    }

    #[test]
    fn the_servers_retry_delay_is_used_unless_it_is_too_long() {
        assert_eq!(retry_schedule(400, &[]), (vec![], None));
        assert_eq!(retry_schedule(503, &[("retry-after", "-1")]), (vec![250, 500, 1000], Some(30)));
        assert_eq!(retry_schedule(429, &[("retry-after", "25")]), (vec![25_000, 25_000], Some(30)));
        assert_eq!(retry_schedule(429, &[("retry-after", "9"), ("retry-after-ms", "125")]), (vec![125; 3], Some(30)));
        assert_eq!(retry_schedule(429, &[("retry-after", "Thu, 01 Jan 1970 00:00:00 GMT")]), (vec![0; 3], Some(30)));
        assert_eq!(retry_schedule(429, &[("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT")]), (vec![], Some(3600)));
        assert_eq!(retry_schedule(429, &[("x-should-retry", "false")]), (vec![], Some(30)));
    }
}
