//! `agsh identity`: manages the identities of people and agents, and their tokens.

use std::process::ExitCode;

use agsh_api::proto::identities_client::IdentitiesClient;
use agsh_api::proto::{
    self, AddIdentityRequest, GenesisRequest, Identity, IssueTokenRequest, ListIdentitiesRequest, ListTokensRequest,
    RemoveIdentityRequest, RevokeTokenRequest, Token,
};
use agsh_api::render;
use agsh_base::home::Home;
use agsh_base::output;
use agsh_policy::limits;
use tonic::transport::Channel;

use crate::connection::{self, into_result};
use crate::fingerprint;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    /// The user whose identities to manage. Only root may name another user.
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// Print JSON.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create the agent `owner` and, acting as it, the restricted agent `chat`. This works only once.
    Genesis,
    /// Add an agent, or a person who acts for you.
    Add {
        name: String,
        /// Add a person and not an agent.
        #[arg(long, conflicts_with_all = ["tier", "autonomy"])]
        person: bool,
        /// `admin` may start children, and `member` may not [default: member].
        #[arg(long)]
        tier: Option<String>,
        /// The highest autonomy of its runs: 0 can read, 1 can also write and run programs, and 2 can also use secrets
        /// and request rights [default: 1].
        #[arg(long, value_name = "LEVEL")]
        autonomy: Option<u32>,
    },
    /// List identities.
    List,
    /// Remove an identity, revoke its tokens and end its runs.
    Remove { name: String },
    /// Issue a token, and print it. It is never shown again.
    Token {
        /// The identity that the token acts as [default: yourself].
        name: Option<String>,
        /// What the token may be used for, such as `events:read`. Can be repeated [default: what the board needs].
        #[arg(long, value_delimiter = ',')]
        scope: Vec<String>,
        /// How long the token is valid, such as `8h` or `30d` [default: 1d].
        #[arg(long = "for", value_name = "TIME", value_parser = limits::parse_seconds)]
        seconds: Option<u64>,
        /// Bind the token to this client certificate, in PEM, instead of creating a secret. Whoever presents the
        /// certificate over gRPC holds the token.
        #[arg(long, value_name = "FILE")]
        certificate: Option<std::path::PathBuf>,
    },
    /// List tokens.
    Tokens,
    /// Revoke a token, and end the logins and streams that were opened with it.
    Revoke {
        /// The token's id, as `agsh identity tokens` shows it.
        id: String,
    },
}

pub(crate) fn run(args: Args) -> ExitCode {
    connection::execute(async {
        let service = IdentitiesClient::new(connection::connect(&Home::from_env()).await?);
        output::print(&mut std::io::stdout(), &act(service, args).await?)?;
        Ok(ExitCode::SUCCESS)
    })
}

async fn act(mut service: IdentitiesClient<Channel>, args: Args) -> anyhow::Result<String> {
    let user = args.user.unwrap_or_default();
    let json = args.json;
    let identities = |all: &[Identity]| if json { output::json(&all) } else { Ok(identity_table(all)) };
    let identity = |one: Identity| if json { output::json(&one) } else { Ok(identity_table(&[one])) };
    Ok(match args.action {
        Action::Genesis => identities(&into_result(service.genesis(GenesisRequest { user }).await)?.identities)?,
        Action::List => identities(&into_result(service.list(ListIdentitiesRequest { user }).await)?.identities)?,
        Action::Add { name, person, tier, autonomy } => {
            let kind = if person { "person" } else { "agent" }.into();
            let tier = tier.unwrap_or_default();
            identity(into_result(service.add(AddIdentityRequest { name, user, kind, tier, autonomy }).await)?)?
        }
        Action::Remove { name } => identity(into_result(service.remove(RemoveIdentityRequest { name, user }).await)?)?,
        Action::Token { name, scope, seconds, certificate } => {
            let certificate_sha256 = match &certificate {
                Some(path) => fingerprint::fingerprint(path)?,
                None => Vec::new(),
            };
            let identity = name.unwrap_or_default();
            let seconds = seconds.unwrap_or(0);
            let issued = into_result(
                service
                    .issue_token(IssueTokenRequest { identity, user, scopes: scope, seconds, certificate_sha256 })
                    .await,
            )?;
            if json {
                return Ok(output::json(&issued)?);
            }
            let Token { id, scopes, expires_unix_nano, .. } = issued.token.unwrap_or_default();
            let scopes = scopes.join(", ");
            let until = proto::rfc3339(expires_unix_nano, 0);
            if certificate.is_some() {
                return Ok(format!("The certificate holds token {id}, which has {scopes} until {until}."));
            }
            output::print_error(&format!("token {id} has {scopes} until {until}; it is not shown again"));
            issued.secret
        }
        Action::Tokens => {
            let tokens = into_result(service.list_tokens(ListTokensRequest { user }).await)?.tokens;
            if json { output::json(&tokens)? } else { token_table(&tokens) }
        }
        Action::Revoke { id } => {
            let token = into_result(service.revoke_token(RevokeTokenRequest { id }).await)?;
            if json { output::json(&token)? } else { token_table(&[token]) }
        }
    })
}

fn identity_table(identities: &[Identity]) -> String {
    let rows = identities.iter().cloned().map(|identity| {
        let Identity { name, user, kind, tier, autonomy, created_unix_nano, created_by, .. } = identity;
        let (tier, autonomy) = if tier.is_empty() { ("-".into(), "-".into()) } else { (tier, autonomy.to_string()) };
        [name, user, kind, tier, autonomy, proto::rfc3339(created_unix_nano, 0), created_by]
    });
    output::table(["NAME", "USER", "KIND", "TIER", "AUTONOMY", "CREATED", "BY"], rows)
}

fn token_table(tokens: &[Token]) -> String {
    let rows = tokens.iter().cloned().map(|token| {
        let holder = render::qualified_name(&token.user, &token.identity);
        let expires = proto::rfc3339(token.expires_unix_nano, 0);
        [token.id, holder, token.kind, token.status, expires, token.scopes.join(",")]
    });
    output::table(["TOKEN", "FOR", "KIND", "STATUS", "EXPIRES", "SCOPES"], rows)
}
