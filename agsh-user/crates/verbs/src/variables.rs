//! Checks the environment variables that a call sets, for the session or for one command.

use std::collections::BTreeMap;

use crate::failure::Failure;

/// The kernel's limit on one environment variable, including its name, less the `=` and the final NUL.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;
const MAX_NAME_BYTES: usize = 256;
/// The most variables of a session, and of one command. It bounds the result of `get_session`, which lists them all.
pub(crate) const MAX_VARIABLES: usize = 256;

/// An invalid name may be a whole `NAME=value`, so it must not appear in an error or in the log.
pub(crate) fn is_valid_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain)
}

/// Checks that a call may set the variable `name`, or unset it if `value` is `None`. No error quotes the value.
pub(crate) fn check(name: &str, value: Option<&str>) -> Result<(), Failure> {
    let value = value.unwrap_or_default();
    let problem = if !is_valid_name(name) {
        format!("a name is 1 to {MAX_NAME_BYTES} letters, digits, `_`, `.` or `-`; give its value apart from it")
    } else if name.starts_with("AGSH_") {
        format!("{name} is agsh's to set, as all AGSH_ names are")
    } else if value.contains('\0') {
        "a value cannot hold a NUL".into()
    } else if name.len() + value.len() > MAX_VARIABLE_BYTES {
        format!("a name and its value can have {MAX_VARIABLE_BYTES} bytes")
    } else {
        return Ok(());
    };
    Err(Failure::Error(problem))
}

/// Checks the argument `env` of a command.
pub(crate) fn check_all(env: &BTreeMap<String, String>) -> Result<(), Failure> {
    if env.len() > MAX_VARIABLES {
        return Err(Failure::Error(format!("`env` can have {MAX_VARIABLES} variables")));
    }
    env.iter().try_for_each(|(name, value)| check(name, Some(value)))
}
