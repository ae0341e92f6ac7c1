//! The environment variables that point a run's programs to its model gateway and its proxy, and make them trust the
//! proxy's CA.

use std::ffi::OsString;

use agsh_ipc::run::{Gateway, TrustFiles};
use agsh_policy::http::placeholder;
use agsh_policy::{HttpRule, SealedManifest};

/// Variables that name a CA bundle. OpenSSL, Go and most other programs read the first. The rest are for programs that
/// ship their own bundle.
const TRUST_VARIABLES: [&str; 11] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

pub(crate) fn variables(
    sealed: &SealedManifest,
    gateway: Option<&Gateway>,
    trust: &TrustFiles,
) -> Vec<(OsString, OsString)> {
    let Some(gateway) = gateway else { return Vec::new() };
    let mut variables = Vec::new();
    if let Some(model) = &sealed.model {
        variables.extend(model_variables(sealed, &model.main.name, gateway));
    }
    if !sealed.http.is_empty() {
        variables.extend(proxy_variables(sealed, gateway, trust));
    }
    variables
}

fn model_variables(sealed: &SealedManifest, model: &str, gateway: &Gateway) -> Vec<(OsString, OsString)> {
    let url = format!("http://{}", gateway.address);
    let versioned = format!("{url}/v1");
    let key = gateway.model_key();
    // `OPENAI_API_BASE` is the older name of `OPENAI_BASE_URL`, which LiteLLM and others still read.
    let mut settings = vec![
        ("OPENAI_BASE_URL", versioned.as_str()),
        ("OPENAI_API_BASE", &versioned),
        ("OPENAI_API_KEY", &key),
        ("OPENAI_MODEL", model),
    ];
    // A manifest that has a provider's key reaches that provider by itself. Anthropic's clients get a token and not an
    // API key, since programs that take any provider choose Anthropic when they see its key.
    let has_own = |prefix: &str| sealed.env_set.keys().chain(&sealed.env_pass).any(|name| name.starts_with(prefix));
    if !["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL", "CLAUDE_CODE_OAUTH"]
        .into_iter()
        .any(has_own)
    {
        settings.extend([
            ("ANTHROPIC_BASE_URL", url.as_str()),
            ("ANTHROPIC_AUTH_TOKEN", &key),
            ("ANTHROPIC_MODEL", model),
        ]);
    }
    if !["GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL"].into_iter().any(has_own) {
        settings.extend([("GOOGLE_GEMINI_BASE_URL", url.as_str()), ("GEMINI_API_KEY", &key), ("GEMINI_MODEL", model)]);
    }
    settings.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn proxy_variables(sealed: &SealedManifest, gateway: &Gateway, trust: &TrustFiles) -> Vec<(OsString, OsString)> {
    let Gateway { address, password } = gateway;
    let login = password.as_ref().map(|password| format!("agsh:{password}@")).unwrap_or_default();
    let proxy = format!("http://{login}{address}");
    let direct = if sealed.http.iter().any(HttpRule::may_be_loopback) { "" } else { "localhost,127.0.0.1,::1" };
    let mut settings = vec![("https_proxy", proxy.as_str()), ("no_proxy", direct)];
    if sealed.http.iter().any(|rule| !rule.is_secure()) {
        settings.push(("http_proxy", proxy.as_str()));
    }
    let mut variables: Vec<_> = settings
        .into_iter()
        .flat_map(|(name, value)| [(name.into(), value.into()), (name.to_uppercase().into(), value.into())])
        .collect();
    variables.push(("NODE_USE_ENV_PROXY".into(), "1".into()));
    variables.extend(TRUST_VARIABLES.map(|name| (name.into(), trust.pem.clone().into())));
    variables.push(("WGETRC".into(), trust.wget.clone().into()));
    variables.push(("JAVA_TOOL_OPTIONS".into(), java_options(gateway, direct, trust).into()));
    let name_of = |secret: &str| format!("AGSH_SECRET_{}", secret.to_uppercase().replace('-', "_"));
    variables.extend(sealed.secrets().into_iter().map(|secret| (name_of(secret).into(), placeholder(secret).into())));
    variables
}

/// Every JVM reads these options, and none reads the usual variables. `direct` lists the hosts that need no proxy.
fn java_options(gateway: &Gateway, direct: &str, trust: &TrustFiles) -> String {
    let mut options = format!("\"-Djavax.net.ssl.trustStore={}\"", trust.java.display());
    let mut add = |key: &str, value: &str| options = format!("{options} -D{key}={value}");
    add("http.nonProxyHosts", &direct.replace(',', "|"));
    for scheme in ["http", "https"] {
        add(&format!("{scheme}.proxyHost"), &gateway.address.ip().to_string());
        add(&format!("{scheme}.proxyPort"), &gateway.address.port().to_string());
        // Maven and Gradle read these. The JDK's own client does not.
        if let Some(password) = &gateway.password {
            add(&format!("{scheme}.proxyUser"), "agsh");
            add(&format!("{scheme}.proxyPassword"), password);
        }
    }
    options
}
