//! Signs a request with AWS Signature Version 4, in place of the signature that the client made with a placeholder.

use agsh_api::secret::is_aws_word;
use agsh_api::token::Token;
use agsh_base::error::Context as _;
use agsh_base::hash::sha256_hex;
use http_body_util::{BodyExt as _, Full};
use hyper::Request;
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use percent_encoding::{percent_decode_str, percent_encode};
use ring::hmac;

use crate::request::{Body, Fault, read_whole};
use crate::scrub::UNRESERVED;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const PAYLOAD_HASH: &str = "x-amz-content-sha256";
const SESSION_TOKEN: &str = "x-amz-security-token";
/// The most bytes of a body that must be hashed, and so held, before it is sent. S3's bodies are streamed.
const MAX_HASHED_BYTES: usize = 16 << 20;

/// A region or service that is empty is taken from the client's own signature.
pub(crate) struct Key<'a> {
    pub id: &'a str,
    pub token: &'a Token,
    pub region: &'a str,
    pub service: &'a str,
}

/// Converts `text` to a header's value that HTTP/2 does not compress against other requests' values.
pub(crate) fn sensitive(text: &str) -> Result<HeaderValue, Fault> {
    let mut value = HeaderValue::from_bytes(text.as_bytes()).context("cannot put the secret in a header")?;
    value.set_sensitive(true);
    Ok(value)
}

/// Adds the headers that a signature needs, and returns the value of `Authorization`.
pub(crate) async fn sign(request: &mut Request<Body>, key: Key<'_>) -> Result<String, Fault> {
    let (region, service) = region_and_service(request.headers(), &key)?;
    let is_s3 = service.starts_with("s3");
    let payload_hash = payload_hash(request, is_s3).await?;
    let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
    let headers = request.headers_mut();
    headers.insert("x-amz-date", sensitive(&time)?);
    headers.remove(SESSION_TOKEN);
    if !key.token.session_token.is_empty() {
        headers.insert(SESSION_TOKEN, sensitive(&key.token.session_token)?);
    }

    let (names, lines) = canonical_headers(headers);
    let uri = request.uri();
    let path = canonical_path(uri.path(), is_s3);
    let query = canonical_query(uri.query().unwrap_or_default());
    let canonical = format!("{}\n{path}\n{query}\n{lines}\n{names}\n{payload_hash}", request.method());
    let scope = format!("{}/{region}/{service}/aws4_request", &time[.."YYYYMMDD".len()]);
    let to_sign = format!("{ALGORITHM}\n{time}\n{scope}\n{}", sha256_hex(canonical));
    let mut signature = format!("AWS4{}", key.token.value).into_bytes();
    for text in scope.split('/').chain([to_sign.as_str()]) {
        signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &signature), text.as_bytes()).as_ref().into();
    }
    Ok(format!(
        "{ALGORITHM} Credential={}/{scope}, SignedHeaders={names}, Signature={}",
        key.id,
        hex::encode(signature)
    ))
}

fn region_and_service(headers: &HeaderMap, key: &Key<'_>) -> Result<(String, String), Fault> {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
    // The client's credential is KEY/DATE/REGION/SERVICE/aws4_request.
    let mut parts = given.rsplit_once("/aws4_request").map_or("", |(credential, _)| credential).rsplit('/');
    let mut choose = |own: &str| {
        let clients = parts.next().unwrap_or_default();
        let chosen = if own.is_empty() { clients } else { own };
        (!chosen.is_empty() && is_aws_word(chosen)).then(|| chosen.to_owned())
    };
    let service = choose(key.service);
    choose(key.region).zip(service).ok_or_else(|| {
        Fault::Invalid(
            "cannot sign a request that names no AWS region and service; have the client sign it with the placeholder, \
             or set the secret with --region and --service"
                .into(),
        )
    })
}

/// Returns what the signature says of the body. The server checks a hash that the client has declared.
async fn payload_hash(request: &mut Request<Body>, is_s3: bool) -> Result<String, Fault> {
    if is_s3 {
        request.headers_mut().entry(PAYLOAD_HASH).or_insert(HeaderValue::from_static("UNSIGNED-PAYLOAD"));
    }
    if let Some(declared) = request.headers().get(PAYLOAD_HASH).and_then(|value| value.to_str().ok()) {
        if declared.starts_with("STREAMING-AWS4") {
            return Err(Fault::Invalid(
                "cannot sign each chunk of a body; turn off the client's payload signing or chunked encoding".into(),
            ));
        }
        return Ok(declared.into());
    }
    let body = read_whole(std::mem::take(request.body_mut()), MAX_HASHED_BYTES).await.ok_or_else(|| {
        Fault::Invalid(format!("the body to sign is over {} MiB, or did not arrive whole", MAX_HASHED_BYTES >> 20))
    })?;
    let hash = sha256_hex(&body);
    *request.body_mut() = Full::new(body).map_err(Into::into).boxed();
    Ok(hash)
}

/// Returns the names of the signed headers, and their lines.
fn canonical_headers(headers: &HeaderMap) -> (String, String) {
    let is_signed = |name: &&str| name.starts_with("x-amz-") || ["host", "content-type", "content-md5"].contains(name);
    let mut names: Vec<_> = headers.keys().map(hyper::header::HeaderName::as_str).filter(is_signed).collect();
    names.sort_unstable();
    let mut lines = String::new();
    for &name in &names {
        let squeeze = |value: &HeaderValue| {
            String::from_utf8_lossy(value.as_bytes()).split_whitespace().collect::<Vec<_>>().join(" ")
        };
        let values: Vec<_> = headers.get_all(name).iter().map(squeeze).collect();
        lines.extend([name, ":", &values.join(","), "\n"]);
    }
    (names.join(";"), lines)
}

fn encode_once(text: &str) -> String {
    percent_encode(&percent_decode_str(text).collect::<Vec<_>>(), UNRESERVED).to_string()
}

/// S3 takes a path as it is. The other services merge its slashes, and encode it a second time.
fn canonical_path(path: &str, is_s3: bool) -> String {
    let segments: Vec<_> = path.split('/').collect();
    let mut canonical = Vec::new();
    for (index, segment) in segments.iter().enumerate() {
        if is_s3 {
            canonical.push(encode_once(segment));
        } else if !segment.is_empty() || index == 0 || index == segments.len() - 1 {
            canonical.push(percent_encode(segment.as_bytes(), UNRESERVED).to_string());
        }
    }
    canonical.join("/")
}

fn canonical_query(query: &str) -> String {
    let mut pairs = Vec::new();
    for pair in query.replace('+', " ").split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        pairs.push((encode_once(name), encode_once(value)));
    }
    pairs.sort();
    pairs.into_iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("&")
}
