//! The fingerprint of a certificate file.

use std::path::Path;

use agsh_api::pem;
use agsh_base::hash::sha256;
use agsh_settings::listen::read_pem;

/// Returns the SHA-256 of the first certificate in a PEM file.
pub(crate) fn fingerprint(path: &Path) -> anyhow::Result<Vec<u8>> {
    Ok(sha256(&[&pem::certificates(&read_pem(path)?, &path.to_string_lossy())?[0]]).to_vec())
}
