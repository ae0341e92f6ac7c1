//! A stored secret and its validation. The command line runs the same checks as the broker, before it prompts for the
//! value.

use std::collections::BTreeSet;

use agsh_base::error::Result;
use agsh_policy::Origin;
use agsh_policy::http::check_secret_name;
use agsh_sys::clock;
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::http::drop_hop_by_hop;
use crate::proto;

/// The minimum length of a secret, and of an encoding of one that is scrubbed. Shorter strings would match by chance.
pub const MIN_BYTES: usize = 4;

/// The maximum length of a secret, which is the usual limit of servers on a header.
pub const MAX_VALUE_BYTES: usize = 8 << 10;

const MAX_ORIGINS: usize = 32;

const MAX_FIELD_BYTES: usize = 256;

/// A secret, with where and how it is sent. It does not implement `Debug`, so that no message can print it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    pub origins: Vec<Origin>,
    pub header: String,
    pub scheme: Scheme,
    pub source: Source,
    set_unix_nano: i64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scheme {
    Bearer,
    Basic(String),
    Raw,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Value(String),
    Credential(String),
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

impl Secret {
    pub fn new(requested: &proto::Secret, value: &[u8]) -> Result<Self, String> {
        check_secret_name(&requested.name)?;
        let origins = requested
            .origins
            .iter()
            .map(|origin| Origin::try_from(origin.clone()))
            .collect::<Result<BTreeSet<_>, _>>()?;
        if let Some(origin) = origins.iter().find(|origin| !origin.secure) {
            return Err(format!(
                "a secret is never sent in clear text, so {origin} cannot be its origin; use https://"
            ));
        }
        if !(1..=MAX_ORIGINS).contains(&origins.len()) {
            return Err(format!("a secret needs from 1 to {MAX_ORIGINS} origins"));
        }
        if [&requested.header, &requested.username, &requested.credential]
            .iter()
            .any(|word| word.len() > MAX_FIELD_BYTES || word.contains(char::is_control))
        {
            return Err(format!(
                "a header, user name or credential has at most {MAX_FIELD_BYTES} bytes, and no control character"
            ));
        }
        let header = if requested.header.is_empty() { AUTHORIZATION } else { parse_header(&requested.header)? };
        let scheme = match (requested.scheme.as_str(), requested.username.as_str()) {
            ("" | "basic", name) if name.contains(':') => {
                return Err("the user name of basic authentication cannot hold a colon".into());
            }
            ("", "") if header != AUTHORIZATION => Scheme::Raw,
            ("" | "bearer", "") => Scheme::Bearer,
            ("raw", "") => Scheme::Raw,
            ("" | "basic", name) => Scheme::Basic(name.into()),
            _ => return Err("the scheme must be bearer, basic or raw, and only basic takes a user name".into()),
        };
        let source = match requested.credential.as_str() {
            "" => Source::Value(check_value(value)?.into()),
            name if value.is_empty() => Source::Credential(name.into()),
            _ => return Err("give a value or a credential, not both".into()),
        };
        Ok(Self {
            origins: origins.into_iter().collect(),
            header: header.to_string(),
            scheme,
            source,
            set_unix_nano: clock::now_unix_nano(),
        })
    }

    pub fn describe(&self, name: &str) -> proto::Secret {
        let (scheme, username) = match &self.scheme {
            Scheme::Bearer => ("bearer", ""),
            Scheme::Basic(username) => ("basic", username.as_str()),
            Scheme::Raw => ("raw", ""),
        };
        proto::Secret {
            name: name.into(),
            origins: self.origins.iter().map(ToString::to_string).collect(),
            header: self.header.clone(),
            scheme: scheme.into(),
            username: username.into(),
            credential: if let Source::Credential(name) = &self.source { name.clone() } else { String::new() },
            set_unix_nano: self.set_unix_nano,
        }
    }
}

fn parse_header(text: &str) -> Result<HeaderName, String> {
    let name = HeaderName::try_from(text).map_err(|_| "the header's name must be one word, such as X-Api-Key")?;
    let mut alone = hyper::HeaderMap::from_iter([(name.clone(), HeaderValue::from(0))]);
    drop_hop_by_hop(&mut alone);
    if alone.is_empty() || ["host", "content-length", "accept-encoding"].contains(&name.as_str()) {
        return Err(format!("{name} is a header that agsh sets or drops; choose another"));
    }
    Ok(name)
}
