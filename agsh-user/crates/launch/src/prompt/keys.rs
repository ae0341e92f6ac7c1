//! Tells a person's answer from keys that were typed ahead, and from what a run has made the terminal send.
//!
//! A run can send queries whose replies arrive as input, and some terminals let it choose a part of a reply. So an answer
//! is one digit and Enter, after a silence, and anything else starts the silence anew.

use std::time::{Duration, Instant};

/// Longer than the gaps in anyone's typing.
const SILENCE: Duration = Duration::from_secs(1);
const CTRL_C: u8 = 3;
const BACKSPACES: [u8; 2] = [8, 127];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Input {
    /// It was meant for the run's program.
    ForRun,
    Consumed,
    Digit(u8),
    Interrupt,
}

pub(super) struct Keys {
    silent_since: Instant,
    /// Whether there has been a silence. Until then, the person may not have seen the prompt.
    was_ready: bool,
    pub typed: Option<u8>,
}

impl Keys {
    pub(super) fn new(now: Instant) -> Self {
        Self { silent_since: now, was_ready: false, typed: None }
    }

    /// How long until keys can answer.
    pub(super) fn wait(&self, now: Instant) -> Duration {
        (self.silent_since + SILENCE).saturating_duration_since(now)
    }

    pub(super) fn take(&mut self, bytes: &[u8], now: Instant) -> Input {
        if self.wait(now).is_zero() {
            self.was_ready = true;
            match (self.typed.take(), bytes) {
                (_, [CTRL_C]) => return Input::Interrupt,
                (None, &[digit @ b'1'..=b'9', b'\r']) | (Some(digit), [b'\r']) => return Input::Digit(digit - b'0'),
                (None, &[digit @ b'1'..=b'9']) => {
                    self.typed = Some(digit);
                    return Input::Consumed;
                }
                (_, [key]) if BACKSPACES.contains(key) => return Input::Consumed,
                _ => {}
            }
        }
        self.silent_since = now;
        // The program may be waiting for the reply to a query, which starts with an escape.
        let is_reply = bytes.len() > 1 && bytes[0] == 0x1b;
        if is_reply || !self.was_ready { Input::ForRun } else { Input::Consumed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives each input at its time in milliseconds, and returns what the last one was taken for.
    fn last(inputs: &[(u64, &str)]) -> Input {
        let start = Instant::now();
        let mut keys = Keys::new(start);
        let taken =
            inputs.iter().map(|(millis, text)| keys.take(text.as_bytes(), start + Duration::from_millis(*millis)));
        taken.collect::<Vec<_>>().pop().unwrap()
    }

    #[test]
    fn a_digit_and_enter_answer_after_a_silence() {
        assert_eq!(last(&[(1000, "2"), (1100, "\r")]), Input::Digit(2));
        assert_eq!(last(&[(500, "x"), (1500, "3\r")]), Input::Digit(3));
        assert_eq!(last(&[(1000, "2"), (1100, "\x7f"), (1200, "1"), (1300, "\r")]), Input::Digit(1));
    }

    #[test]
    fn typing_and_replies_do_not_answer() {
        assert_eq!(last(&[(999, "2\r")]), Input::ForRun);
        assert_eq!(last(&[(900, "a"), (1800, "2"), (2700, "\r")]), Input::ForRun);
        assert_eq!(last(&[(1000, "\x1b]l\r2\r")]), Input::ForRun);
        assert_eq!(last(&[(1000, "\x1b]l"), (1001, "2\r")]), Input::Consumed);
        assert_eq!(last(&[(1000, "1"), (1100, "2"), (1200, "\r")]), Input::Consumed);
    }
}
