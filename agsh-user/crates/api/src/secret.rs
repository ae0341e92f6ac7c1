//! A secret and its validation. The command line runs the same checks as the broker, before it prompts for the value.

use std::collections::BTreeSet;

use agsh_policy::http::check_secret_name;
use agsh_policy::{Origin, Target};
use agsh_sys::clock;
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::http::drop_hop_by_hop;
use crate::proto;
use crate::token::{Token, as_json, check_value};

const MAX_ORIGINS: usize = 32;
const MAX_FIELD_BYTES: usize = 256;
const MAX_SCOPE_BYTES: usize = 2048;
/// What stands for the value in the start of a path.
pub const PATH_MARK: &str = "{}";

/// A secret, with where and how it is sent. It does not implement `Debug`, so that no message can print it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    pub origins: Vec<Origin>,
    /// Empty if the secret goes in the URL.
    pub header: String,
    pub scheme: Scheme,
    pub source: Source,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oauth: Option<OAuthClient>,
    pub set_unix_nano: i64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scheme {
    Bearer,
    Basic(String),
    Raw,
    /// The value of the query parameter with this name.
    Query(String),
    /// In place of [`PATH_MARK`] in this start of a path.
    Path(String),
    /// AWS Signature Version 4. A region or service that is empty is taken from the client's own signature.
    Aws {
        key_id: String,
        region: String,
        service: String,
    },
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Value(String),
    Credential(String),
    Token(Box<Token>),
    /// The run's caller supplies the value on request. This is the last one that it gave.
    #[serde(skip)]
    Lent(Box<Token>),
}

/// Where and as whom an OAuth access token is renewed.
#[derive(Clone, Serialize, Deserialize)]
pub struct OAuthClient {
    pub token_url: String,
    pub client_id: String,
    pub scope: String,
    /// Whether the server wants JSON, and not the form that the standard prescribes.
    pub takes_json: bool,
}

impl Secret {
    /// Builds a secret to be stored, from `value` or from the credential that `requested` names.
    pub fn new(requested: &proto::Secret, value: &[u8]) -> Result<Self, String> {
        let mut secret = Self::without_value(requested)?;
        secret.source = match requested.credential.as_str() {
            "" if secret.has_parts() => Source::Token(Box::new(secret.read_token(value)?)),
            "" => Source::Value(check_value(value)?.into()),
            _ if !value.is_empty() => return Err("give a value or a credential, not both".into()),
            _ if secret.oauth.is_some() => {
                return Err("a credential cannot be rewritten, so it takes no token URL".into());
            }
            _ if requested.scheme == "aws" && requested.username.is_empty() => return Err(NO_KEY_ID.into()),
            name => Source::Credential(name.into()),
        };
        Ok(secret)
    }

    /// Checks all that a user gives for a secret of their own, except its value.
    pub fn without_value(requested: &proto::Secret) -> Result<Self, String> {
        let secret = Self::lent(requested)?;
        if let Some(origin) = secret.origins.iter().find(|origin| !origin.secure) {
            return Err(in_clear_text(origin));
        }
        if let Some(client) = &secret.oauth {
            if client.client_id.is_empty() {
                return Err(OAUTH_NEEDS.into());
            }
            if !Target::parse(&client.token_url)?.origin.secure {
                return Err(TOKEN_URL_IN_CLEAR_TEXT.into());
            }
        }
        Ok(secret)
    }

    /// Builds a secret whose value the run's caller supplies later. It may go to loopback without TLS, as an agent's
    /// login does if its user has set such a base URL. Its OAuth client is the agent, which names itself at a refresh.
    pub fn lent(requested: &proto::Secret) -> Result<Self, String> {
        check_secret_name(&requested.name)?;
        let proto::Secret { header, username, credential, query, path, region, service, token_url, client_id, .. } =
            requested;
        let words = [header, username, credential, query, path, region, service, token_url, client_id];
        if words.iter().any(|word| word.len() > MAX_FIELD_BYTES || word.contains(char::is_control)) {
            return Err(format!("a setting of a secret has at most {MAX_FIELD_BYTES} bytes, and no control character"));
        }
        let (header, scheme) = parse_placement(requested)?;
        Ok(Self {
            origins: parse_origins(&requested.origins)?,
            header,
            scheme,
            source: Source::Lent(Box::default()),
            oauth: parse_oauth_client(requested)?,
            set_unix_nano: clock::now_unix_nano(),
        })
    }

    fn has_parts(&self) -> bool {
        self.oauth.is_some() || matches!(self.scheme, Scheme::Aws { .. })
    }

    /// Parses what a user or a command gave as this secret's value. For OAuth, one line of text is the refresh token.
    pub fn read_token(&self, input: &[u8]) -> Result<Token, String> {
        let token = match as_json(input) {
            Some(json) if self.has_parts() => Token::from_json(json)?,
            _ if self.oauth.is_some() => Token { refresh_token: check_value(input)?.into(), ..Token::default() },
            _ => Token::of(check_value(input)?),
        };
        match &self.scheme {
            Scheme::Aws { .. } if token.value.is_empty() => Err("the JSON has no `SecretAccessKey`".into()),
            Scheme::Aws { key_id, .. } if key_id.is_empty() && token.key_id.is_empty() => Err(NO_KEY_ID.into()),
            _ if token.secret_parts().iter().all(|part| part.is_empty()) => {
                Err("the JSON has no `refresh_token`, `client_secret` or `access_token`".into())
            }
            _ => Ok(token),
        }
    }

    pub fn describe(&self, name: &str) -> proto::Secret {
        let mut described = proto::Secret {
            name: name.into(),
            origins: self.origins.iter().map(ToString::to_string).collect(),
            header: self.header.clone(),
            credential: if let Source::Credential(name) = &self.source { name.clone() } else { String::new() },
            set_unix_nano: self.set_unix_nano,
            ..proto::Secret::default()
        };
        match self.scheme.clone() {
            Scheme::Bearer => described.scheme = "bearer".into(),
            Scheme::Raw => described.scheme = "raw".into(),
            Scheme::Basic(username) => described = proto::Secret { scheme: "basic".into(), username, ..described },
            Scheme::Query(name) => described.query = name,
            Scheme::Path(start) => described.path = start,
            Scheme::Aws { key_id, region, service } => {
                described = proto::Secret { scheme: "aws".into(), username: key_id, region, service, ..described };
            }
        }
        if let Some(OAuthClient { token_url, client_id, scope, takes_json }) = self.oauth.clone() {
            described = proto::Secret { token_url, client_id, scope, token_json: takes_json, ..described };
        }
        described
    }
}

const NO_KEY_ID: &str = "an AWS key needs its id: give it as the user name, or as `AccessKeyId` in JSON";
const OAUTH_NEEDS: &str = "OAuth takes both a token URL and a client id, and does not go with the scheme aws";
const TOKEN_URL_IN_CLEAR_TEXT: &str = "a secret is never sent in clear text; use https:// for the token URL";

fn in_clear_text(origin: &Origin) -> String {
    format!("a secret is never sent in clear text, so {origin} cannot be its origin; use https://")
}

fn parse_origins(given: &[String]) -> Result<Vec<Origin>, String> {
    let origins = given.iter().map(|origin| Origin::try_from(origin.clone())).collect::<Result<BTreeSet<_>, _>>()?;
    if let Some(origin) = origins.iter().find(|origin| !origin.secure && !origin.host.is_loopback()) {
        return Err(in_clear_text(origin));
    }
    if !(1..=MAX_ORIGINS).contains(&origins.len()) {
        return Err(format!("a secret needs from 1 to {MAX_ORIGINS} origins"));
    }
    Ok(origins.into_iter().collect())
}

/// Returns the header that carries the secret, if one does, and the form that the secret takes.
fn parse_placement(requested: &proto::Secret) -> Result<(String, Scheme), String> {
    let proto::Secret { header, scheme, username, query, path, region, service, .. } = requested;
    if scheme != "aws" && !(region.is_empty() && service.is_empty()) {
        return Err("only the scheme aws takes a region and a service".into());
    }
    if !(query.is_empty() && path.is_empty()) {
        if [header, scheme, username, query, path].iter().filter(|word| !word.is_empty()).count() > 1 {
            return Err("a secret goes in one place: a header, the query or the path".into());
        }
        return Ok((String::new(), if path.is_empty() { Scheme::Query(query.clone()) } else { parse_path(path)? }));
    }
    let header = if header.is_empty() { AUTHORIZATION } else { parse_header(header)? };
    let scheme = match (scheme.as_str(), username.as_str()) {
        ("aws", _) if header != AUTHORIZATION => return Err("an AWS signature takes no other header".into()),
        ("aws", _) if ![username, region, service].iter().all(|word| is_aws_word(word)) => {
            return Err("an AWS key id, region or service has only letters, digits, `-`, `_` and `.`".into());
        }
        ("aws", key_id) => Scheme::Aws { key_id: key_id.into(), region: region.clone(), service: service.clone() },
        ("" | "basic", name) if name.contains(':') => {
            return Err("the user name of basic authentication cannot hold a colon".into());
        }
        ("", "") if header != AUTHORIZATION => Scheme::Raw,
        ("" | "bearer", "") => Scheme::Bearer,
        ("raw", "") => Scheme::Raw,
        ("" | "basic", name) => Scheme::Basic(name.into()),
        _ => return Err("the scheme must be bearer, basic, raw or aws, and only basic and aws take a user name".into()),
    };
    Ok((header.to_string(), scheme))
}

/// Whether `word` can be a part of the credential scope in an AWS signature.
pub fn is_aws_word(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn parse_path(start: &str) -> Result<Scheme, String> {
    let is_plain = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.~:@=".contains(&byte));
    match start.split_once(PATH_MARK) {
        Some((before, after)) if before.starts_with('/') && is_plain(before) && is_plain(after) => {
            Ok(Scheme::Path(start.trim_end_matches('/').into()))
        }
        _ => Err(format!("write how the path starts, with one {PATH_MARK} for the secret, as in /bot{PATH_MARK}")),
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

fn parse_oauth_client(requested: &proto::Secret) -> Result<Option<OAuthClient>, String> {
    let proto::Secret { token_url, client_id, scope, token_json, .. } = requested.clone();
    if token_url.is_empty() && client_id.is_empty() && scope.is_empty() && !token_json {
        return Ok(None);
    }
    if token_url.is_empty() || requested.scheme == "aws" {
        return Err(OAUTH_NEEDS.into());
    }
    if scope.len() > MAX_SCOPE_BYTES {
        return Err(format!("a scope has at most {MAX_SCOPE_BYTES} bytes"));
    }
    let origin = Target::parse(&token_url).map_err(|problem| format!("in the token URL, {problem}"))?.origin;
    if !origin.secure && !origin.host.is_loopback() {
        return Err(TOKEN_URL_IN_CLEAR_TEXT.into());
    }
    Ok(Some(OAuthClient { token_url, client_id, scope, takes_json: token_json }))
}
