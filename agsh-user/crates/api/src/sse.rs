//! Splits a stream of server-sent events. It limits each event's size and preserves its original bytes.

/// The size limit of one event. It is large because a model's whole answer can arrive as one event.
const MAX_EVENT_BYTES: usize = 4 << 20;

#[derive(Debug, PartialEq)]
pub struct Event {
    pub raw: Vec<u8>,
    /// The event's `data` lines, joined by newlines. Empty for a comment.
    pub data: String,
}

#[derive(Default)]
pub struct Splitter {
    raw: Vec<u8>,
    /// The offset in `raw` of the current, unfinished line.
    line: usize,
}

impl Splitter {
    /// Adds `bytes`, and returns the events that they complete.
    pub fn push(&mut self, bytes: &[u8]) -> Result<Vec<Event>, String> {
        let mut events = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.raw.extend_from_slice(piece);
            if self.raw.len() > MAX_EVENT_BYTES {
                return Err(format!("an event of the stream is over {} MiB", MAX_EVENT_BYTES >> 20));
            }
            if matches!(&self.raw[self.line..], b"\n" | b"\r\n") {
                events.push(self.take());
            } else if piece.ends_with(b"\n") {
                self.line = self.raw.len();
            }
        }
        Ok(events)
    }

    fn take(&mut self) -> Event {
        let Self { raw, .. } = std::mem::take(self);
        let text = String::from_utf8_lossy(&raw);
        let values = text.lines().filter_map(|line| line.strip_prefix("data:"));
        let data = values.map(|value| value.strip_prefix(' ').unwrap_or(value)).collect::<Vec<_>>().join("\n");
        Event { raw, data }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_wherever_the_stream_is_cut() {
        let stream = "data: é\n\n: ping\r\n\r\nevent: x\ndata:a\ndata: b\n\ndata: unfinished\n".as_bytes();
        for size in 1..=stream.len() {
            let mut splitter = Splitter::default();
            let events: Vec<_> = stream.chunks(size).flat_map(|piece| splitter.push(piece).unwrap()).collect();
            assert_eq!(events.iter().map(|event| &event.data).collect::<Vec<_>>(), ["é", "", "a\nb"]);
            assert!(stream.starts_with(&events.into_iter().flat_map(|event| event.raw).collect::<Vec<_>>()));
        }
    }

    #[test]
    fn an_event_that_never_ends_is_refused() {
        assert!(Splitter::default().push(&b"data: x\n".repeat(MAX_EVENT_BYTES / 8 + 1)).is_err());
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    /// The events do not depend on where the stream is cut, and no byte is lost or passed on twice.
    #[test]
    fn event_stream() {
        agsh_fuzz::run(&["data: é\n\n: ping\r\n\r\nevent: x\ndata:a\ndata: b\n\n"], "\n \r \r\n data:", |input| {
            let mut whole = Splitter::default();
            let mut cut = Splitter::default();
            let events = whole.push(input).unwrap();
            let pieces = input.chunks(1 + input.len() % 7);
            assert_eq!(pieces.flat_map(|piece| cut.push(piece).unwrap()).collect::<Vec<_>>(), events);
            assert_eq!(events.into_iter().flat_map(|event| event.raw).chain(whole.raw).collect::<Vec<_>>(), input);
        });
    }
}
