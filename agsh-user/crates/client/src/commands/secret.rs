//! `agsh secret`: manages the credentials that the broker adds to a run's requests. No run ever sees their values.

use std::io::{BufRead as _, IsTerminal as _, Read as _, stdin, stdout};
use std::os::fd::AsFd as _;
use std::process::ExitCode;

use agsh_api::proto::secrets_client::SecretsClient;
use agsh_api::proto::{self, ListSecretsRequest, RemoveSecretRequest, SetSecretRequest};
use agsh_api::secret::Secret;
use agsh_api::token::MAX_JSON_BYTES;
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_launch::PolicyFlags;
use agsh_sys::{clock, wipe};
use anyhow::Context as _;
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};
use tonic::transport::Channel;

use crate::lender::store::{self, SecretCommand};
use crate::{connection, owner};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    /// The owner. Only root may name another [default: the caller, or whoever ran sudo].
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store a secret, replacing any with the same name. The value is read from standard input.
    Set(Box<Set>),
    /// List secrets, without their values.
    List {
        #[arg(long)]
        json: bool,
    },
    /// Remove a secret. Live runs lose it at once.
    Remove { name: String },
}

#[derive(clap::Args)]
struct Set {
    name: String,
    /// An origin to which the secret may be sent, such as <https://api.github.com>. Can be repeated.
    #[arg(long, required = true, value_name = "URL")]
    origin: Vec<String>,
    /// The HTTP header that carries the secret [default: Authorization].
    #[arg(long, value_name = "NAME")]
    header: Option<String>,
    /// The query parameter that carries the secret, in place of a header.
    #[arg(long, value_name = "NAME")]
    query: Option<String>,
    /// The start of the path that carries the secret, with {} in its place, such as /bot{}.
    #[arg(long, value_name = "START")]
    path: Option<String>,
    /// The format of the header's value [default: bearer for Authorization, and raw for any other header]. aws signs
    /// each request with Signature Version 4.
    #[arg(long, value_parser = ["bearer", "basic", "raw", "aws"])]
    scheme: Option<String>,
    /// The user name for basic authentication, with the secret as the password. Git hosts need this. For aws, the id
    /// of the access key.
    #[arg(long, value_name = "NAME")]
    username: Option<String>,
    /// Read the value from this systemd credential of agsh's services instead of storing it. Needs root.
    #[arg(long, value_name = "NAME")]
    credential: Option<String>,
    /// Take the value from this shell command, such as a vault's, whenever a run needs it. Nothing secret is stored.
    #[arg(long, value_name = "LINE", conflicts_with_all = ["credential", "token_url"])]
    command: Option<String>,
    /// For aws, the region to sign for [default: the one that the client signed for].
    #[arg(long, value_name = "NAME")]
    region: Option<String>,
    /// For aws, the service to sign for [default: the one that the client signed for].
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// Where to get OAuth access tokens. The value is then a refresh token, or JSON with a `refresh_token` or a
    /// `client_secret`.
    #[arg(long, value_name = "URL", requires = "client_id")]
    token_url: Option<String>,
    /// The OAuth client's id.
    #[arg(long, value_name = "ID", requires = "token_url")]
    client_id: Option<String>,
    /// The OAuth scopes to ask for, separated by spaces.
    #[arg(long, value_name = "SCOPES", requires = "token_url")]
    oauth_scope: Option<String>,
    /// Send the token request as JSON, for a server that takes no form.
    #[arg(long, requires = "token_url")]
    token_json: bool,
}

pub(crate) fn run(args: Args) -> ExitCode {
    connection::execute(act(&Home::from_env(), args))
}

async fn act(home: &Home, Args { action, user: named }: Args) -> anyhow::Result<ExitCode> {
    let user = owner::owner(named.clone());
    let connect = async || anyhow::Ok(SecretsClient::new(connection::connect(home).await?));
    // The broker is always called first, since root cannot return once it has become the owner.
    let owners_directory = || anyhow::Ok(PolicyFlags { user: named, ..PolicyFlags::default() }.become_user()?.config);
    match action {
        Action::Set(set) => {
            let (secret, command) = set.describe();
            let name = secret.name.clone();
            // Validate the flags first, so that the user does not type the secret only to be told that a flag is wrong.
            Secret::without_value(&secret).map_err(anyhow::Error::msg)?;
            let command = if let Some(command) = command {
                remove_stored(connect().await?, &name, user).await?;
                let path = std::env::var("PATH").unwrap_or_default();
                Some(SecretCommand { secret, command, path, set_unix_nano: clock::now_unix_nano() })
            } else {
                let value = if secret.credential.is_empty() { read_value(&name)? } else { Vec::new() };
                connection::into_result(
                    connect().await?.set(SetSecretRequest { secret: Some(secret), value, user }).await,
                )?;
                None
            };
            store::put(&owners_directory()?, &name, command)?;
        }
        Action::List { json } => {
            let stored = connection::into_result(connect().await?.list(ListSecretsRequest { user }).await)?.secrets;
            let mut secrets: Vec<_> =
                stored.into_iter().map(|secret| Listed { secret, command: String::new() }).collect();
            for (name, SecretCommand { secret, command, set_unix_nano, .. }) in store::load(&owners_directory()?)? {
                let described = Secret::lent(&secret).map_err(anyhow::Error::msg)?.describe(&name);
                secrets.push(Listed { secret: proto::Secret { set_unix_nano, ..described }, command });
            }
            secrets.sort_by(|a, b| a.secret.name.cmp(&b.secret.name));
            output::print(&mut stdout(), &if json { output::json(&secrets)? } else { table(secrets) })?;
        }
        Action::Remove { name } => {
            let was_stored = remove_stored(connect().await?, &name, user).await?;
            if !store::put(&owners_directory()?, &name, None)? && !was_stored {
                output::print_error(&format!(
                    "there is no secret `{}`; `agsh secret list` shows them",
                    text::clip(&name)
                ));
                return Ok(ExitCode::FAILURE);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Removes a secret that the broker stores, and returns whether there was one.
async fn remove_stored(mut broker: SecretsClient<Channel>, name: &str, user: String) -> anyhow::Result<bool> {
    match broker.remove(RemoveSecretRequest { name: name.into(), user }).await {
        Err(status) if status.code() == tonic::Code::NotFound => Ok(false),
        removed => connection::into_result(removed).map(|_| true),
    }
}

impl Set {
    /// Returns where and how the secret is sent, and the command that gives its value.
    fn describe(self) -> (proto::Secret, Option<String>) {
        let secret = proto::Secret {
            name: self.name,
            origins: self.origin,
            header: self.header.unwrap_or_default(),
            scheme: self.scheme.unwrap_or_default(),
            username: self.username.unwrap_or_default(),
            credential: self.credential.unwrap_or_default(),
            query: self.query.unwrap_or_default(),
            path: self.path.unwrap_or_default(),
            region: self.region.unwrap_or_default(),
            service: self.service.unwrap_or_default(),
            token_url: self.token_url.unwrap_or_default(),
            client_id: self.client_id.unwrap_or_default(),
            scope: self.oauth_scope.unwrap_or_default(),
            token_json: self.token_json,
            set_unix_nano: 0,
        };
        (secret, self.command)
    }
}

#[derive(serde::Serialize)]
struct Listed {
    #[serde(flatten)]
    secret: proto::Secret,
    /// Empty unless the value comes from a command.
    command: String,
}

fn read_value(name: &str) -> anyhow::Result<Vec<u8>> {
    wipe::start();
    nix::sys::prctl::set_dumpable(false).context("cannot keep the value out of core dumps")?;
    read_input(name).context("cannot read the value from standard input")
}

/// Reads the value: all of standard input or, from a terminal, one line with echo turned off.
fn read_input(name: &str) -> anyhow::Result<Vec<u8>> {
    /// How far to read past the limit. It leaves room for a line ending, and lets a value that is too long be detected.
    const SLACK: usize = 16;
    // Bypass the buffer of `std::io::Stdin`, which is never freed and therefore never wiped.
    let input = std::fs::File::from(stdin().as_fd().try_clone_to_owned()?);
    let mut reader = std::io::BufReader::new(&input).take((MAX_JSON_BYTES + SLACK) as u64);
    let mut value = Vec::new();
    if !input.is_terminal() {
        reader.read_to_end(&mut value)?;
        return Ok(value);
    }
    let before = tcgetattr(&input)?;
    let mut hidden = before.clone();
    hidden.local_flags = (hidden.local_flags - LocalFlags::ECHO) | LocalFlags::ECHONL;
    tcsetattr(&input, SetArg::TCSAFLUSH, &hidden)?;
    eprint!("Value of {name}: ");
    let read = reader.read_until(b'\n', &mut value);
    tcsetattr(&input, SetArg::TCSAFLUSH, &before)?;
    read?;
    Ok(value)
}

fn table(secrets: Vec<Listed>) -> String {
    let row = |Listed { secret, command }| {
        let sources = [("credential", &secret.credential), ("command", &command), ("refreshed at", &secret.token_url)];
        let places = [("query", &secret.query), ("path", &secret.path)];
        let first_set = |choices: &[(&str, &String)]| {
            choices.iter().find(|(_, text)| !text.is_empty()).map(|(label, text)| format!("{label} {text}"))
        };
        let source = first_set(&sources).unwrap_or_else(|| "stored".into());
        let scheme =
            first_set(&places).unwrap_or_else(|| format!("{} {}", secret.scheme, secret.username).trim_end().into());
        [secret.name, secret.header, scheme, source, proto::rfc3339(secret.set_unix_nano, 0), secret.origins.join(" ")]
    };
    output::table(["NAME", "HEADER", "SCHEME", "SOURCE", "SET", "ORIGINS"], secrets.into_iter().map(row))
}
