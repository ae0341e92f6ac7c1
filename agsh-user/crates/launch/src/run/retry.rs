//! Tries the start of a child again while the services restart, or while its family is at a limit.
//!
//! No command can run twice by this. A worker gets its command from the caller, and only after the start has succeeded.

use std::time::Duration;

use agsh_ipc::launch::SILENCE_TIMEOUT;

use crate::services::TransientError;

/// Longer than the minute over which starts are counted.
pub(crate) const MAX_WAIT_FOR_ROOM: Duration = Duration::from_mins(2);
/// Between tries, doubling up to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(500));

/// How much longer a start may wait for each obstacle. Only its own waits count, so pausing a run uses none of it.
#[derive(Clone, Copy)]
pub(crate) struct WaitBudget {
    pub for_room: Duration,
    pub for_services: Duration,
}

impl WaitBudget {
    /// Returns false if there is none left after `waited`.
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

/// `on_obstacle` hears of each failed try, and may renew the patience.
pub(crate) fn until_started<T>(
    initial: WaitBudget,
    mut start: impl FnMut() -> anyhow::Result<T>,
    mut on_error: impl FnMut(&TransientError, &mut WaitBudget),
) -> anyhow::Result<T> {
    let mut left = initial;
    let mut delay = PAUSES.0;
    loop {
        let transient = match start() {
            Ok(started) => return Ok(started),
            Err(error) => error.downcast::<TransientError>()?,
        };
        // The services answered, so the next restart is another one.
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
        delay = (delay * 2).min(PAUSES.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT: WaitBudget =
        WaitBudget { for_room: Duration::from_millis(200), for_services: Duration::from_millis(100) };

    /// The number of tries that it took, if each but the last of `errors` is tried again.
    fn tries(budget: WaitBudget, errors: Vec<anyhow::Error>) -> Result<usize, String> {
        let (mut errors, mut count) = (errors.into_iter(), 0);
        let start = || {
            count += 1;
            errors.next().map_or(Ok(count), Err)
        };
        until_started(budget, start, |_, _| {}).map_err(|error| agsh_base::error::describe(error.as_ref()))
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
