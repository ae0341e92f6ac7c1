//! The chats that wait at an interrupt for a person to come back.

use std::collections::HashMap;
use std::time::Instant;

/// Who talks, and the id of the request.
pub(crate) type Key = (String, String);

/// Names one wait. A run that asks again for what is pending waits at the same key a second time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ticket(u64);

struct Wait<T> {
    chat: T,
    began: Instant,
    ticket: Ticket,
}

pub(crate) struct Waiting<T> {
    waits: HashMap<Key, Wait<T>>,
    issued: u64,
}

impl<T> Default for Waiting<T> {
    fn default() -> Self {
        Self { waits: HashMap::new(), issued: 0 }
    }
}

impl<T> Waiting<T> {
    /// `began` is when the chat did.
    pub(crate) fn add(&mut self, key: Key, chat: T, began: Instant) -> Ticket {
        self.issued += 1;
        let ticket = Ticket(self.issued);
        self.waits.insert(key, Wait { chat, began, ticket });
        ticket
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&T> {
        self.waits.get(key).map(|wait| &wait.chat)
    }

    pub(crate) fn take(&mut self, key: &Key) -> Option<T> {
        self.waits.remove(key).map(|wait| wait.chat)
    }

    pub(crate) fn give_up(&mut self, ticket: Ticket) {
        self.waits.retain(|_, wait| wait.ticket != ticket);
    }

    /// Returns whether `who` had any.
    pub(crate) fn give_up_oldest(&mut self, who: &str) -> bool {
        let oldest = self.waits.iter().filter(|(key, _)| key.0 == who).min_by_key(|(_, wait)| wait.began);
        let Some(ticket) = oldest.map(|(_, wait)| wait.ticket) else { return false };
        self.give_up(ticket);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_an_earlier_wait_does_not_end_a_later_one_at_the_same_request() {
        let mut waiting = Waiting::default();
        let key = Key::default();
        let first = waiting.add(key.clone(), 1, Instant::now());
        assert_eq!(waiting.take(&key), Some(1));
        let second = waiting.add(key.clone(), 2, Instant::now());
        waiting.give_up(first);
        assert_eq!(waiting.get(&key), Some(&2));
        waiting.give_up(second);
        assert_eq!(waiting.get(&key), None);
    }
}
