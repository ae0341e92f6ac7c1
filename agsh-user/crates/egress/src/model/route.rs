//! The requests that the gateway forwards, in each of its three protocols. An API key opens other routes too, such as
//! those for stored files, and the gateway refuses them.

use agsh_api::json_shape::Fields;
use agsh_api::model_allowlist::{anthropic, gemini, openai};
use agsh_policy::Server;
use hyper::Uri;
use percent_encoding::utf8_percent_encode;

use crate::scrub::UNRESERVED;

const ANTHROPIC_PATHS: [&str; 2] = ["/messages", "/messages/count_tokens"];
const GEMINI_ACTIONS: [&str; 3] = [":generateContent", ":streamGenerateContent?alt=sse", ":countTokens"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    OpenAi,
    Anthropic,
    Gemini,
}

impl Protocol {
    /// Returns the protocol of the client that asks for `path`, whether or not the gateway has that route.
    pub(crate) fn of(path: &str) -> Self {
        if path.starts_with("/v1/messages") {
            Self::Anthropic
        } else if path.starts_with("/v1beta/") || (path.starts_with("/v1/models/") && path.contains(':')) {
            Self::Gemini
        } else {
            Self::OpenAi
        }
    }

    /// Lists the routes, for an error message.
    pub(crate) fn routes(self) -> String {
        match self {
            Self::OpenAi => {
                format!(
                    "only GET /models, and POST {}, beneath /v1",
                    openai::ROUTES.each_ref().map(|(path, _)| *path).join(", ")
                )
            }
            Self::Anthropic => format!("only POST {}, beneath /v1", ANTHROPIC_PATHS.join(", ")),
            Self::Gemini => format!("only POST /v1beta/models/NAME with {}", GEMINI_ACTIONS.join(", ")),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub protocol: Protocol,
    /// What follows the base URL or, for Gemini, the model's name.
    pub ending: &'static str,
    pub allowed: &'static Fields,
}

impl Route {
    pub(crate) fn find(uri: &Uri) -> Option<Self> {
        let protocol = Protocol::of(uri.path());
        let path = uri.path().strip_prefix("/v1")?;
        let (ending, allowed) = match protocol {
            Protocol::OpenAi => {
                openai::ROUTES.iter().find(|(known, _)| *known == path).map(|(path, fields)| (*path, fields))?
            }
            Protocol::Anthropic => (ANTHROPIC_PATHS.into_iter().find(|known| *known == path)?, &anthropic::REQUEST),
            Protocol::Gemini => {
                let (_, action) = path.trim_start_matches("beta").strip_prefix("/models/")?.rsplit_once(':')?;
                let is_sse = uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "alt=sse"));
                let asked = format!(":{action}{}", if is_sse { "?alt=sse" } else { "" });
                (GEMINI_ACTIONS.into_iter().find(|known| *known == asked)?, &gemini::REQUEST)
            }
        };
        Some(Self { protocol, ending, allowed })
    }

    /// Whether the route only counts a prompt's tokens, for which no provider charges.
    pub(crate) fn is_free(&self) -> bool {
        self.ending.ends_with("count_tokens") || self.ending.ends_with("countTokens")
    }

    /// Returns the URL to send the request to. Anthropic's and Google's base URLs are usually written without a version.
    pub(crate) fn url_at(&self, server: &Server) -> String {
        let base = server.url();
        let is_versioned = ["/v1", "/v1beta", "/v1alpha", "/publishers/google"].iter().any(|end| base.ends_with(end));
        let version = |default| if is_versioned { "" } else { default };
        match self.protocol {
            Protocol::OpenAi => format!("{base}{}", self.ending),
            Protocol::Anthropic => format!("{base}{}{}", version("/v1"), self.ending),
            Protocol::Gemini => {
                let name = utf8_percent_encode(server.name.trim_start_matches("models/"), UNRESERVED);
                format!("{base}{}/models/{name}{}", version("/v1beta"), self.ending)
            }
        }
    }
}
