//! The `KEY:VALUE` labels that make up a run's scope.

use agsh_base::text;

/// The number and size of labels are limited because every event of the run repeats them.
pub(crate) const MAX_LABELS: usize = 16;
const MAX_LABEL_BYTES: usize = 256;

pub fn parse_label(label: &str) -> Result<(String, String), String> {
    match label.split_once(':') {
        _ if label.len() > MAX_LABEL_BYTES => Err(format!("a label can have at most {MAX_LABEL_BYTES} bytes")),
        _ if text::printable(label) != label => Err("a label cannot hold control characters".into()),
        Some((key, value)) if !key.is_empty() && !value.is_empty() => Ok((key.into(), value.into())),
        _ => Err("write a key, a colon and a value, such as branch:main".into()),
    }
}
