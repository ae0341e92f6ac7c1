//! The messages that are sent to the model, and how they are shortened when they outgrow its context.
//!
//! Messages are truncated or dropped, and never summarized. A request for a summary would not fit either, and the
//! summary would present tool output as the user's words.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// How often the conversation may be shortened for one request. Each round removes a third, so this many reduce the
/// largest request that the gateway accepts to nothing.
pub(crate) const MAX_SHORTENINGS: u32 = 32;
/// The start of every note that tells the model that something was left out.
const NOTE_PREFIX: &str = "[agsh left out";
/// A result of up to this size is not truncated, because the note that replaces it is about as long.
const MIN_RESULT_BYTES: usize = 512;
/// The first message of a chat, and the latest round of calls, are never dropped if they are smaller than this.
const SMALL_BYTES: usize = 4 << 10;
/// How many tools the note about dropped messages names, and how many characters of each name it keeps.
const MAX_NAMED: usize = 16;
const MAX_NAME_CHARS: usize = 32;

/// A message, followed by the results of its tool calls. They are kept or dropped together, because servers reject a
/// call without its result and a result without its call.
type Round = Vec<Value>;

#[derive(Default)]
pub(crate) struct Conversation {
    rounds: Vec<Round>,
    gap: Option<Gap>,
}

/// A record of the messages that have been dropped.
#[derive(Default)]
struct Gap {
    /// The index in `rounds` at which the earliest dropped message was. The note is inserted there.
    at: usize,
    messages: usize,
    /// The number of dropped calls to each tool.
    calls: BTreeMap<String, usize>,
}

fn size(messages: &[Value]) -> usize {
    messages.iter().map(|message| message.to_string().len()).sum()
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// Truncates a tool result to at most `room` bytes, and returns by how many bytes its message has shrunk.
fn truncate_result(result: &mut Value, room: usize) -> usize {
    let before = size(std::slice::from_ref(result));
    let text = content(result);
    if text.len() <= room.max(MIN_RESULT_BYTES) {
        return 0;
    }
    let start = &text[..text.floor_char_boundary(room.saturating_sub(MIN_RESULT_BYTES / 2))];
    let what = if start.is_empty() { "this result" } else { "the rest of this result" };
    result["content"] = format!(
        "{start}{NOTE_PREFIX} {what} to fit your context. The call was made. \
         If you need what it gave, ask for less at a time.]"
    )
    .into();
    before.saturating_sub(size(std::slice::from_ref(result)))
}

impl Conversation {
    pub(crate) fn push(&mut self, message: Value) {
        match self.rounds.last_mut() {
            Some(round) if message["role"] == "tool" => round.push(message),
            _ => self.rounds.push(vec![message]),
        }
    }

    pub(crate) fn messages(&self) -> Vec<Value> {
        let (before, after) = self.rounds.split_at(self.gap.as_ref().map_or(0, |gap| gap.at));
        let note = self.gap.as_ref().map(Gap::note);
        before.iter().flatten().cloned().chain(note).chain(after.iter().flatten().cloned()).collect()
    }

    /// Removes about a third of what may be removed: first old tool results, then the ends of the latest results, and
    /// then old messages. Returns a description for the user, or `None` if nothing more can be removed.
    pub(crate) fn shorten(&mut self) -> Option<String> {
        let kept = self.always_kept();
        let latest = self.rounds.len().checked_sub(1).filter(|&last| self.rounds[last].len() > 1);
        let sizes = self.rounds.iter().zip(&kept).filter(|(_, is_kept)| !**is_kept).map(|(round, _)| size(round));
        let total: usize = sizes.sum();
        let mut excess = total.div_ceil(3);
        let mut emptied = 0;
        let mut shortened = 0;

        let old_rounds = latest.unwrap_or(self.rounds.len());
        for result in self.rounds[..old_rounds].iter_mut().flat_map(|round| &mut round[1..]) {
            if excess == 0 {
                break;
            }
            let saved = truncate_result(result, 0);
            excess = excess.saturating_sub(saved);
            if saved > 0 {
                emptied += 1;
            }
        }
        // The model has not seen the latest results yet, so truncate them only if they make up over half of what may be
        // removed.
        if let Some(results) = latest.map(|latest| &mut self.rounds[latest][1..])
            && excess > 0
            && size(results) > total / 2
        {
            let longest = results.iter().map(|result| content(result).len()).max().unwrap_or(0);
            for result in results {
                let saved = truncate_result(result, longest / 2);
                excess = excess.saturating_sub(saved);
                if saved > 0 {
                    shortened += 1;
                }
            }
        }
        let mut dropped = self.drop_oldest(&kept[..old_rounds], excess);
        // As a last resort, empty the latest results. If they are empty already, drop their round.
        if let Some(latest) = latest
            && emptied + shortened + dropped == 0
        {
            for result in &mut self.rounds[latest][1..] {
                if truncate_result(result, 0) > 0 {
                    shortened += 1;
                }
            }
            if shortened == 0 && size(&self.rounds[latest]) > SMALL_BYTES {
                dropped = self.drop_round(latest);
            }
        }

        let counts =
            [(emptied, "", "older result"), (shortened, "the end of ", "new result"), (dropped, "", "message")];
        let mut parts = Vec::new();
        for (count, part, noun) in counts.into_iter().filter(|(count, ..)| *count > 0) {
            parts.push(format!("{part}{count} {noun}{}", if count == 1 { "" } else { "s" }));
        }
        if parts.is_empty() {
            return None;
        }
        Some(format!("the conversation outgrew the model's context, so agsh left out {}", parts.join(" and ")))
    }

    /// Returns, for each round, whether it must be kept. That holds for a system prompt, for the last user message (the
    /// task), and for the first user message if it is small.
    fn always_kept(&self) -> Vec<bool> {
        let is_users = |round: &Round| round[0]["role"] == "user";
        let first = self.rounds.iter().position(is_users);
        let task = self.rounds.iter().rposition(is_users);
        let is_kept = |(at, round): (usize, &Round)| {
            round[0]["role"] == "system" || Some(at) == task || (Some(at) == first && size(round) < SMALL_BYTES)
        };
        self.rounds.iter().enumerate().map(is_kept).collect()
    }

    /// Drops the oldest rounds until about `excess` bytes are gone. Only the first `kept.len()` rounds are considered,
    /// and those marked in `kept` are skipped. Returns the number of messages that were dropped.
    fn drop_oldest(&mut self, kept: &[bool], mut excess: usize) -> usize {
        let mut at = 0;
        let mut dropped = 0;
        for &is_kept in kept {
            if is_kept || excess == 0 {
                at += 1;
            } else {
                excess = excess.saturating_sub(size(&self.rounds[at]));
                dropped += self.drop_round(at);
            }
        }
        dropped
    }

    fn drop_round(&mut self, at: usize) -> usize {
        let round = self.rounds.remove(at);
        let gap = self.gap.get_or_insert_with(|| Gap { at, ..Gap::default() });
        gap.at = gap.at.min(at);
        gap.messages += round.len();
        for call in round[0]["tool_calls"].as_array().into_iter().flatten() {
            let name = call["function"]["name"].as_str().unwrap_or_default().chars();
            let name: String = name.filter(|c| c.is_ascii_alphanumeric() || *c == '_').take(MAX_NAME_CHARS).collect();
            *gap.calls.entry(name).or_default() += 1;
        }
        round.len()
    }
}

impl Gap {
    fn note(&self) -> Value {
        let calls: Vec<_> =
            self.calls.iter().take(MAX_NAMED).map(|(name, count)| format!("{name} ({count})")).collect();
        let made = if calls.is_empty() {
            String::new()
        } else {
            format!(
                " In them you called {}. What those calls did still holds, so check before you repeat one.",
                calls.join(", ")
            )
        };
        let content = format!("{NOTE_PREFIX} {} earlier messages to fit your context.{made}]", self.messages);
        json!({ "role": "user", "content": content })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn text_message(role: &str, content: &str) -> Value {
        json!({ "role": role, "content": content })
    }

    fn add_round(conversation: &mut Conversation, reasoning: usize, results: &[usize]) {
        let ids: Vec<_> = (0..results.len()).map(|call| format!("{}-{call}", conversation.rounds.len())).collect();
        let calls: Vec<_> = ids.iter().map(|id| json!({ "id": id, "function": { "name": "read_file" } })).collect();
        conversation
            .push(json!({ "role": "assistant", "reasoning_content": "r".repeat(reasoning), "tool_calls": calls }));
        for (id, bytes) in ids.iter().zip(results) {
            conversation.push(json!({ "role": "tool", "tool_call_id": id, "content": "é".repeat(bytes / 2) }));
        }
    }

    fn new_conversation() -> Conversation {
        let mut conversation = Conversation::default();
        conversation.push(text_message("system", "Rules."));
        conversation.push(text_message("user", "First."));
        conversation
    }

    #[test]
    fn old_results_are_removed_before_the_latest_and_before_any_message() {
        let mut conversation = new_conversation();
        for _ in 0..3 {
            add_round(&mut conversation, 10, &[9000]);
        }
        let before = conversation.messages();
        assert!(conversation.shorten().unwrap().ends_with("left out 2 older results"));
        let after = conversation.messages();
        assert_eq!((0..before.len()).filter(|&at| before[at] != after[at]).collect::<Vec<_>>(), [3, 5]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::with_cases(40) })]

        #[test]
        fn shortening_ends_and_keeps_the_task_and_each_call_with_its_result(
            rounds in prop::collection::vec((0..6000_usize, prop::collection::vec(0..9000_usize, 1..4)), 0..12),
            task_at in 0..12_usize,
        ) {
            let mut conversation = new_conversation();
            let task = text_message("user", &"The task. ".repeat(600));
            let (earlier, later) = rounds.split_at(task_at.min(rounds.len()));
            for (reasoning, results) in earlier {
                add_round(&mut conversation, *reasoning, results);
            }
            conversation.push(task.clone());
            for (reasoning, results) in later {
                add_round(&mut conversation, *reasoning, results);
            }
            let whole = conversation.messages();
            let mut tries = 0;
            while conversation.shorten().is_some() {
                tries += 1;
                let messages = conversation.messages();
                prop_assert!(tries <= MAX_SHORTENINGS);
                prop_assert!(messages[..2] == whole[..2] && messages.contains(&task));
                prop_assert!(messages.iter().any(|message| content(message).contains(NOTE_PREFIX)));
                let mut unanswered = Vec::new();
                for message in &messages {
                    if message["role"] == "tool" {
                        prop_assert_eq!(&unanswered.remove(0), &message["tool_call_id"]);
                    } else {
                        prop_assert!(
                            unanswered.is_empty() && (message["role"] != "assistant" || whole.contains(message))
                        );
                        let calls = message["tool_calls"].as_array().into_iter().flatten();
                        unanswered.extend(calls.map(|call| call["id"].clone()));
                    }
                }
                prop_assert!(unanswered.is_empty());
            }
            prop_assert!(size(&conversation.messages()) < size(&[task]) + SMALL_BYTES + 400);
        }
    }
}
