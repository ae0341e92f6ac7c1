//! The value of a secret that has several parts or that expires: OAuth tokens, or AWS credentials.

use agsh_sys::clock;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The minimum length of a secret, and of an encoding of one that is scrubbed. Shorter strings would match by chance.
pub const MIN_BYTES: usize = 4;
/// The maximum length of a secret, which is the usual limit of servers on a header.
pub const MAX_VALUE_BYTES: usize = 8 << 10;
/// The maximum length of the JSON that holds a token's parts. It fits in one gRPC request.
pub const MAX_JSON_BYTES: usize = 14 << 10;
/// A token is renewed this long before it expires, or at half of the time that it has left if that is later.
const RENEWAL_MARGIN_SECONDS: i64 = 60;

/// It does not implement `Debug`, so that no message can print it. A part that is absent is empty.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Token {
    /// What authenticates a request: a key, an OAuth access token, or an AWS secret access key.
    pub value: String,
    /// The Unix time from which `value` must be renewed before it is used.
    pub renew_at: Option<i64>,
    pub refresh_token: String,
    pub client_secret: String,
    /// The id of an AWS access key.
    pub key_id: String,
    pub session_token: String,
}

pub fn now_seconds() -> i64 {
    clock::now_unix_nano() / 1_000_000_000
}

/// Validates a value read from a file or a pipe, and strips any BOM and trailing line ending. Errors never quote the
/// value.
pub fn check_value(input: &[u8]) -> Result<&str, String> {
    let text = str::from_utf8(input).map_err(|_| "the value is not UTF-8 text")?;
    let value = text.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']);
    if !(MIN_BYTES..=MAX_VALUE_BYTES).contains(&value.len()) {
        return Err(format!("the value must have from {MIN_BYTES} to {MAX_VALUE_BYTES} bytes"));
    }
    if value.contains(char::is_control) || value.trim() != value {
        return Err(
            "the value has several lines, a control character or space at an end, and no header can carry that".into(),
        );
    }
    Ok(value)
}

/// Returns `input` without any BOM and leading space, if it is meant as a JSON object.
pub fn as_json(input: &[u8]) -> Option<&[u8]> {
    let input = input.strip_prefix("\u{feff}".as_bytes()).unwrap_or(input).trim_ascii_start();
    input.starts_with(b"{").then_some(input)
}

impl Token {
    pub fn of(value: &str) -> Self {
        Self { value: value.into(), ..Self::default() }
    }

    /// Parses an OAuth token response (RFC 6749, section 5.1), or the output of an AWS `credential_process`.
    pub fn from_json(json: &[u8]) -> Result<Self, String> {
        if json.len() > MAX_JSON_BYTES {
            return Err(format!("the JSON is over {MAX_JSON_BYTES} bytes"));
        }
        // The parser's message could quote a token.
        let fields: Value = serde_json::from_slice(json).map_err(|error| {
            format!("the value is not valid JSON (line {}, column {})", error.line(), error.column())
        })?;
        let part = |name: &str| match &fields[name] {
            Value::Null => Ok(String::new()),
            Value::String(text) if text.is_empty() => Ok(String::new()),
            Value::String(text) => {
                check_value(text.as_bytes()).map(String::from).map_err(|problem| format!("in `{name}`, {problem}"))
            }
            _ => Err(format!("`{name}` must be a string")),
        };
        let now = now_seconds();
        let renew_at = |expiry: i64| expiry - (expiry.saturating_sub(now) / 2).clamp(0, RENEWAL_MARGIN_SECONDS);
        Ok(Self {
            value: part(if fields["SecretAccessKey"].is_null() { "access_token" } else { "SecretAccessKey" })?,
            renew_at: expiry(&fields, now)?.map(renew_at),
            refresh_token: part("refresh_token")?,
            client_secret: part("client_secret")?,
            key_id: part("AccessKeyId")?,
            session_token: part("SessionToken")?,
        })
    }

    pub fn is_due(&self) -> bool {
        self.value.is_empty() || self.renew_at.is_some_and(|time| time <= now_seconds())
    }

    /// Returns the parts that must stay secret.
    pub fn secret_parts(&self) -> [&str; 4] {
        [&self.value, &self.session_token, &self.refresh_token, &self.client_secret]
    }
}

/// Returns the Unix time at which the token in `fields` expires, if they say.
fn expiry(fields: &Value, now: i64) -> Result<Option<i64>, String> {
    // Some servers send the number in a string.
    let seconds = |value: &Value| value.as_i64().or_else(|| value.as_str()?.parse().ok());
    if let Some(time) = fields["Expiration"].as_str() {
        let time: jiff::Timestamp = time.parse().map_err(|_| "`Expiration` must be a time in RFC 3339")?;
        return Ok(Some(time.as_second()));
    }
    Ok(seconds(&fields["expires_at"]).or_else(|| Some(now.saturating_add(seconds(&fields["expires_in"])?))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_due_shortly_before_it_expires() {
        let in_seconds =
            |json: &str| Token::from_json(json.as_bytes()).unwrap().renew_at.map(|time| time - now_seconds());
        assert!(matches!(in_seconds(r#"{"expires_in": 3600}"#), Some(3539..=3540)));
        assert!(matches!(in_seconds(r#"{"expires_in": "20"}"#), Some(9..=10)));
        assert!(matches!(in_seconds(r#"{"Expiration": "2001-01-01T00:00:00+00:00"}"#), Some(..0)));
        assert_eq!(in_seconds(r#"{"access_token": "abcd"}"#), None);
    }

    #[test]
    fn no_error_quotes_a_part() {
        for json in [r#"{"access_token": "hunter2\nx"}"#, r#"{"access_token": ["hunter2"]}"#, "{hunter2"] {
            assert!(Token::from_json(json.as_bytes()).is_err_and(|problem| !problem.contains("hunter2")), "{json}");
        }
    }
}
