//! Puts a secret into a request: in a header, in the query, in the path, or as an AWS signature.

use agsh_api::secret::{PATH_MARK, Scheme, Secret};
use agsh_api::token::Token;
use agsh_base::error::Context as _;
use agsh_policy::http::placeholder;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hyper::header::HeaderName;
use hyper::{Request, Uri};
use percent_encoding::{AsciiSet, percent_decode_str, utf8_percent_encode};

use crate::request::{Body, Fault};
use crate::scrub::UNRESERVED;
use crate::sigv4;

/// The bytes that are encoded in a path. Tokens for paths often hold a `/` or a `:`, which servers expect as they are.
const IN_PATH: &AsciiSet = &UNRESERVED.remove(b'/').remove(b':');

/// A secret with its current value.
pub(crate) struct Credential {
    pub name: String,
    pub secret: Secret,
    pub token: Token,
}

impl Credential {
    /// Whether a request for this path and query has a place for the secret. A secret for the path goes only where its
    /// owner said, since anywhere else a server might store or echo it.
    pub(crate) fn fits(&self, path_and_query: &str) -> bool {
        match &self.secret.scheme {
            Scheme::Path(start) => self.after_start(start, path_and_query).is_some(),
            _ => true,
        }
    }

    fn after_start<'p>(&self, start: &str, path_and_query: &'p str) -> Option<&'p str> {
        let rest = path_and_query.strip_prefix(&start.replace(PATH_MARK, &placeholder(&self.name)))?;
        (rest.is_empty() || rest.starts_with(['/', '?'])).then_some(rest)
    }

    pub(crate) async fn add_to(&self, request: &mut Request<Body>) -> Result<(), Fault> {
        let value = self.token.value.as_str();
        let header = match &self.secret.scheme {
            Scheme::Bearer => format!("Bearer {value}"),
            Scheme::Basic(username) => format!("Basic {}", STANDARD.encode(format!("{username}:{value}"))),
            Scheme::Raw => value.into(),
            Scheme::Aws { key_id, region, service } => {
                let key_id = if self.token.key_id.is_empty() { key_id } else { &self.token.key_id };
                sigv4::sign(request, sigv4::Key { id: key_id, token: &self.token, region, service }).await?
            }
            Scheme::Query(name) => return set_uri(request, &with_parameter(request.uri(), name, value)),
            Scheme::Path(start) => {
                let given = request.uri().to_string();
                let Some(rest) = self.after_start(start, &given) else { return Ok(()) };
                let start = start.replace(PATH_MARK, &utf8_percent_encode(value, IN_PATH).to_string());
                return set_uri(request, &format!("{start}{rest}"));
            }
        };
        let name = HeaderName::try_from(&self.secret.header).context("cannot name the secret's header")?;
        request.headers_mut().insert(name, sigv4::sensitive(&header)?);
        Ok(())
    }
}

fn set_uri(request: &mut Request<Body>, path_and_query: &str) -> Result<(), Fault> {
    *request.uri_mut() = Uri::try_from(path_and_query).context("cannot put the secret in the URL")?;
    Ok(())
}

/// Returns the path and query of `uri`, with the parameter `name` set to `value` alone.
fn with_parameter(uri: &Uri, name: &str, value: &str) -> String {
    let own = format!("{}={}", utf8_percent_encode(name, UNRESERVED), utf8_percent_encode(value, UNRESERVED));
    let is_other = |pair: &&str| {
        !pair.is_empty() && !percent_decode_str(pair.split('=').next().unwrap_or_default()).eq(name.bytes())
    };
    let pairs: Vec<_> = uri.query().unwrap_or_default().split('&').filter(is_other).chain([own.as_str()]).collect();
    format!("{}?{}", uri.path(), pairs.join("&"))
}
