//! Tries the start of a child again while the services restart, or while its family is at a limit.
//!
//! No command can run twice by this. A worker gets its command from the caller, and only after the start has succeeded.

use std::time::Duration;

use agsh_ipc::launch::SILENCE_TIMEOUT;

use crate::services::Obstacle;

/// Longer than the minute over which starts are counted.
pub(crate) const MAX_WAIT_FOR_ROOM: Duration = Duration::from_mins(2);
/// Between tries, doubling up to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(500));

/// How much longer a start may wait for each obstacle. Only its own waits count, so pausing a run uses none of it.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    pub for_room: Duration,
    pub for_services: Duration,
}

impl Patience {
    /// Returns false if there is none left after `waited`.
    fn spend(&mut self, obstacle: &Obstacle, waited: Duration) -> bool {
        let (left, waited) = match obstacle {
            Obstacle::Full(_) => (&mut self.for_room, waited),
            Obstacle::Unavailable(_) => (&mut self.for_services, waited),
            Obstacle::Silent(_) => (&mut self.for_services, waited + SILENCE_TIMEOUT),
        };
        *left = left.saturating_sub(waited);
        !left.is_zero()
    }
}

/// `on_obstacle` hears of each failed try, and may renew the patience.
pub(crate) fn until_started<T>(
    given: Patience,
    mut start: impl FnMut() -> anyhow::Result<T>,
    mut on_obstacle: impl FnMut(&Obstacle, &mut Patience),
) -> anyhow::Result<T> {
    let mut left = given;
    let mut pause = PAUSES.0;
    loop {
        let obstacle = match start() {
            Ok(started) => return Ok(started),
            Err(error) => error.downcast::<Obstacle>()?,
        };
        // The services answered, so the next restart is another one.
        if matches!(obstacle, Obstacle::Full(_)) {
            left.for_services = given.for_services;
        }
        on_obstacle(&obstacle, &mut left);
        if !left.spend(&obstacle, pause) {
            let waited = if matches!(obstacle, Obstacle::Full(_)) { given.for_room } else { given.for_services };
            return Err(anyhow::Error::new(obstacle).context(format!("gave up after {:.0} s", waited.as_secs_f32())));
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(PAUSES.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BRIEF: Patience = Patience { for_room: Duration::from_millis(200), for_services: Duration::from_millis(100) };

    /// The number of tries that it took, if each but the last of `errors` is tried again.
    fn tries(patience: Patience, errors: Vec<anyhow::Error>) -> Result<usize, String> {
        let (mut errors, mut count) = (errors.into_iter(), 0);
        let start = || {
            count += 1;
            errors.next().map_or(Ok(count), Err)
        };
        until_started(patience, start, |_, _| {}).map_err(|error| agsh_base::error::describe(error.as_ref()))
    }

    #[test]
    fn each_obstacle_is_waited_for_as_long_as_its_own_patience_lasts() {
        let full = |count| (0..count).map(|_| Obstacle::Full("full".into()).into()).collect();
        let down = |count| (0..count).map(|_| Obstacle::Unavailable("down".into()).into()).collect();
        assert_eq!(tries(BRIEF, full(2)), Ok(3));
        assert_eq!(tries(BRIEF, full(3)), Err("gave up after 0 s: full".into()));
        assert_eq!(tries(BRIEF, down(1)), Ok(2));
        assert_eq!(tries(BRIEF, down(2)), Err("gave up after 0 s: down".into()));
    }

    #[test]
    fn a_silence_counts_as_waiting() {
        let silent = || vec![Obstacle::Silent("silent".into()).into()];
        assert!(tries(Patience { for_services: SILENCE_TIMEOUT, ..BRIEF }, silent()).is_err());
        assert_eq!(tries(Patience { for_services: SILENCE_TIMEOUT * 2, ..BRIEF }, silent()), Ok(2));
    }

    #[test]
    fn a_refusal_is_not_tried_again() {
        assert_eq!(tries(BRIEF, vec![anyhow::anyhow!("refused")]), Err("refused".into()));
    }
}
