//! Retries the start of a child while the services restart, or while a limit on runs has been reached.
//!
//! A retry cannot run a command twice, because the caller sends the command to the worker only after the start has
//! succeeded.

use std::time::Duration;

use agsh_ipc::launch::SILENCE_TIMEOUT;

use crate::services::TransientError;

/// How long to wait at a limit on runs. It is longer than the one-minute window of the limit on the rate of starts.
pub(crate) const MAX_WAIT_FOR_ROOM: Duration = Duration::from_mins(2);
/// The delay between attempts starts at this, and doubles up to [`MAX_DELAY`].
const FIRST_DELAY: Duration = Duration::from_millis(50);
const MAX_DELAY: Duration = Duration::from_millis(500);

/// How much longer a start may wait for each kind of transient error. The budget is charged for nominal delays and not
/// by the clock, so time during which the run is paused does not count.
#[derive(Clone, Copy)]
pub(crate) struct WaitBudget {
    pub for_room: Duration,
    pub for_services: Duration,
}

impl WaitBudget {
    /// Charges one wait to the budget for this kind of error. Returns false if that budget is now spent.
    fn spend(&mut self, transient: &TransientError, waited: Duration) -> bool {
        let (left, waited) = match transient {
            TransientError::Full(_) => (&mut self.for_room, waited),
            TransientError::Unavailable(_) => (&mut self.for_services, waited),
            TransientError::Silent(_) => (&mut self.for_services, waited + SILENCE_TIMEOUT),
        };
        *left = left.saturating_sub(waited);
        !left.is_zero()
    }
}

/// Calls `start` until it succeeds, fails with an error that is not transient, or the budget is spent. `on_error` is
/// called after each transient error, and may renew the budget.
pub(crate) fn until_started<T>(
    initial: WaitBudget,
    mut start: impl FnMut() -> anyhow::Result<T>,
    mut on_error: impl FnMut(&TransientError, &mut WaitBudget),
) -> anyhow::Result<T> {
    let mut left = initial;
    let mut delay = FIRST_DELAY;
    loop {
        let transient = match start() {
            Ok(started) => return Ok(started),
            Err(error) => error.downcast::<TransientError>()?,
        };
        // The services answered, so any later outage is a new one and gets a full budget.
        if matches!(transient, TransientError::Full(_)) {
            left.for_services = initial.for_services;
        }
        on_error(&transient, &mut left);
        if !left.spend(&transient, delay) {
            let waited =
                if matches!(transient, TransientError::Full(_)) { initial.for_room } else { initial.for_services };
            return Err(anyhow::Error::new(transient).context(format!("gave up after {:.0} s", waited.as_secs_f32())));
        }
        std::thread::sleep(delay);
        delay = (delay * 2).min(MAX_DELAY);
    }
}

#[cfg(test)]
mod tests {
    use agsh_base::error::describe;

    use super::*;

    const SHORT: WaitBudget =
        WaitBudget { for_room: Duration::from_millis(200), for_services: Duration::from_millis(100) };

    /// Returns the number of attempts for a start that fails with each of `errors` in turn and then succeeds.
    fn tries(budget: WaitBudget, errors: Vec<anyhow::Error>) -> Result<usize, String> {
        let mut errors = errors.into_iter();
        let mut count = 0;
        let start = || {
            count += 1;
            errors.next().map_or(Ok(count), Err)
        };
        until_started(budget, start, |_, _| {}).map_err(|error| describe(error.as_ref()))
    }

    #[test]
    fn each_kind_of_error_is_retried_until_its_own_budget_is_spent() {
        let full = |count| (0..count).map(|_| TransientError::Full("full".into()).into()).collect();
        let down = |count| (0..count).map(|_| TransientError::Unavailable("down".into()).into()).collect();
        assert_eq!(tries(SHORT, full(2)), Ok(3));
        assert_eq!(tries(SHORT, full(3)), Err("gave up after 0 s: full".into()));
        assert_eq!(tries(SHORT, down(1)), Ok(2));
        assert_eq!(tries(SHORT, down(2)), Err("gave up after 0 s: down".into()));
    }

    #[test]
    fn a_timeout_counts_against_the_budget() {
        let silent = || vec![TransientError::Silent("silent".into()).into()];
        assert!(tries(WaitBudget { for_services: SILENCE_TIMEOUT, ..SHORT }, silent()).is_err());
        assert_eq!(tries(WaitBudget { for_services: SILENCE_TIMEOUT * 2, ..SHORT }, silent()), Ok(2));
    }

    #[test]
    fn a_refusal_is_not_retried() {
        assert_eq!(tries(SHORT, vec![anyhow::anyhow!("refused")]), Err("refused".into()));
    }
}
