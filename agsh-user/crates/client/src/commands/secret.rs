//! `agsh secret`: manages the credentials that the broker adds to a run's requests. No run ever sees their values.

use std::io::{BufRead as _, IsTerminal as _, Read as _, stdin, stdout};
use std::os::fd::AsFd as _;
use std::process::ExitCode;

use agsh_api::proto::secrets_client::SecretsClient;
use agsh_api::proto::{self, ListSecretsRequest, RemoveSecretRequest, SetSecretRequest};
use agsh_api::secret::{MAX_VALUE_BYTES, Secret};
use agsh_base::home::Home;
use agsh_base::output;
use agsh_sys::wipe;
use anyhow::Context as _;
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};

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
    Set(Set),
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
    /// The format of the header's value [default: bearer for Authorization, and raw for any other header].
    #[arg(long, value_parser = ["bearer", "basic", "raw"])]
    scheme: Option<String>,
    /// The user name for basic authentication, with the secret as the password. Git hosts need this.
    #[arg(long, value_name = "NAME")]
    username: Option<String>,
    /// Read the value from this systemd credential of agsh's services instead of storing it. Needs root.
    #[arg(long, value_name = "NAME")]
    credential: Option<String>,
}

pub(crate) fn run(args: Args) -> ExitCode {
    connection::execute(act(&Home::from_env(), args))
}

async fn act(home: &Home, Args { action, user }: Args) -> anyhow::Result<ExitCode> {
    let user = owner::owner(user);
    let connect = async || anyhow::Ok(SecretsClient::new(connection::connect(home).await?));
    match action {
        Action::Set(set) => {
            let request = set.request(user)?;
            connection::into_result(connect().await?.set(request).await)?;
        }
        Action::List { json } => {
            let secrets = connection::into_result(connect().await?.list(ListSecretsRequest { user }).await)?.secrets;
            output::print(&mut stdout(), &if json { output::json(&secrets)? } else { table(secrets) })?;
        }
        Action::Remove { name } => match connect().await?.remove(RemoveSecretRequest { name, user }).await {
            Err(status) if status.code() == tonic::Code::NotFound => {
                output::print_error(&format!("{}; `agsh secret list` shows them", status.message()));
                return Ok(ExitCode::FAILURE);
            }
            removed => {
                connection::into_result(removed)?;
            }
        },
    }
    Ok(ExitCode::SUCCESS)
}

impl Set {
    fn request(self, user: String) -> anyhow::Result<SetSecretRequest> {
        wipe::start();
        nix::sys::prctl::set_dumpable(false).context("cannot keep the value out of core dumps")?;
        let secret = proto::Secret {
            name: self.name,
            origins: self.origin,
            header: self.header.unwrap_or_default(),
            scheme: self.scheme.unwrap_or_default(),
            username: self.username.unwrap_or_default(),
            credential: self.credential.unwrap_or_default(),
            set_unix_nano: 0,
        };
        let mut value = Vec::new();
        if secret.credential.is_empty() {
            // Validate the flags with a dummy value first, so that the user does not type the secret only to be told
            // that a flag is wrong.
            Secret::new(&secret, b"a stand-in").map_err(anyhow::Error::msg)?;
            value = read_value(&secret.name).context("cannot read the value from standard input")?;
        }
        Ok(SetSecretRequest { secret: Some(secret), value, user })
    }
}

/// Reads the value: all of standard input or, from a terminal, one line with echo turned off.
fn read_value(name: &str) -> anyhow::Result<Vec<u8>> {
    /// How far to read past the limit. It leaves room for a line ending, and lets a value that is too long be detected.
    const SLACK: usize = 16;
    // Bypass the buffer of `std::io::Stdin`, which is never freed and therefore never wiped.
    let input = std::fs::File::from(stdin().as_fd().try_clone_to_owned()?);
    let mut reader = std::io::BufReader::new(&input).take((MAX_VALUE_BYTES + SLACK) as u64);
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

fn table(secrets: Vec<proto::Secret>) -> String {
    let row = |secret: proto::Secret| {
        let source =
            if secret.credential.is_empty() { "stored".into() } else { format!("credential {}", secret.credential) };
        let scheme = format!("{} {}", secret.scheme, secret.username).trim_end().into();
        [secret.name, secret.header, scheme, source, proto::rfc3339(secret.set_unix_nano, 0), secret.origins.join(" ")]
    };
    output::table(["NAME", "HEADER", "SCHEME", "SOURCE", "SET", "ORIGINS"], secrets.into_iter().map(row))
}
