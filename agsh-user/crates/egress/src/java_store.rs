//! Writes certificates as a Java key store (JKS). Java reads its trusted certificates from no PEM file.

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use rustls::pki_types::CertificateDer;

const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// The password of every JDK's own store. It only enters the checksum, with the format's fixed salt.
const PASSWORD: &str = "changeit";
const SALT: &[u8] = b"Mighty Aphrodite";

pub(crate) fn encode(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    let number = |count: usize| u32::try_from(count).unwrap_or(u32::MAX).to_be_bytes();
    let string = |text: &str| [&number(text.len())[2..], text.as_bytes()].concat();
    let mut store = [MAGIC.to_be_bytes(), VERSION.to_be_bytes(), number(certificates.len())].concat();
    for (alias, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(string(&alias.to_string()));
        // When the entry was made.
        store.extend(0_u64.to_be_bytes());
        store.extend(string("X.509"));
        store.extend(number(certificate.len()));
        store.extend(certificate.as_ref());
    }
    let mut checksum = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    checksum.update(&PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>());
    checksum.update(SALT);
    checksum.update(&store);
    store.extend(checksum.finish().as_ref());
    store
}
