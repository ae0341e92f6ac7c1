//! The chats that are parked at an interrupt until their user answers it.

use std::collections::HashMap;
use std::time::Instant;

/// The user's name and the id of the capability request.
pub(crate) type Key = (String, String);

/// Identifies one parking of a chat. The key cannot, because a run that repeats a pending request is parked again under
/// the same key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ticket(u64);

struct Parked<T> {
    chat: T,
    began: Instant,
    ticket: Ticket,
}

pub(crate) struct ParkedChats<T> {
    parked: HashMap<Key, Parked<T>>,
    issued: u64,
}

impl<T> Default for ParkedChats<T> {
    fn default() -> Self {
        Self { parked: HashMap::new(), issued: 0 }
    }
}

impl<T> ParkedChats<T> {
    /// Parks `chat`. `began` is when the chat started, which decides the order of eviction.
    pub(crate) fn add(&mut self, key: Key, chat: T, began: Instant) -> Ticket {
        self.issued += 1;
        let ticket = Ticket(self.issued);
        self.parked.insert(key, Parked { chat, began, ticket });
        ticket
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&T> {
        self.parked.get(key).map(|entry| &entry.chat)
    }

    pub(crate) fn take(&mut self, key: &Key) -> Option<T> {
        self.parked.remove(key).map(|entry| entry.chat)
    }

    pub(crate) fn remove(&mut self, ticket: Ticket) {
        self.parked.retain(|_, entry| entry.ticket != ticket);
    }

    /// Removes the oldest parked chat of `user`, and returns whether there was one.
    pub(crate) fn remove_oldest(&mut self, user: &str) -> bool {
        let oldest = self.parked.iter().filter(|(key, _)| key.0 == user).min_by_key(|(_, entry)| entry.began);
        let Some(ticket) = oldest.map(|(_, entry)| entry.ticket) else { return false };
        self.remove(ticket);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expired_ticket_does_not_remove_a_chat_parked_again_under_the_same_key() {
        let mut chats = ParkedChats::default();
        let key = Key::default();
        let first = chats.add(key.clone(), 1, Instant::now());
        assert_eq!(chats.take(&key), Some(1));
        let second = chats.add(key.clone(), 2, Instant::now());
        chats.remove(first);
        assert_eq!(chats.get(&key), Some(&2));
        chats.remove(second);
        assert_eq!(chats.get(&key), None);
    }
}
