//! The thread that answers the broker's requests for lent values, for as long as a run lasts.

use std::collections::BTreeMap;
use std::time::Duration;

use agsh_api::proto::secrets_client::SecretsClient;
use agsh_api::proto::{LendRequest, SupplyRequest, ValueWanted};
use agsh_base::home::Home;
use agsh_base::output::print_error;
use agsh_ipc::run::RunId;
use agsh_launch::Companion;
use agsh_policy::{Evaluator, HttpRule, SealedManifest};
use agsh_sys::wipe;
use anyhow::Context as _;
use tokio::sync::oneshot;
use tonic::Streaming;
use tonic::transport::Channel;

use crate::connection;
use crate::lender::command;
use crate::lender::store::{self, SecretCommand};

/// How long a command's value is used before the command is run again.
const COMMAND_MAX_AGE_SECONDS: u32 = 600;
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);

struct Lender {
    home: Home,
    run: RunId,
    evaluator: Evaluator,
    commands: BTreeMap<String, SecretCommand>,
}

/// One connection to the broker, with its requests for values.
type Loan = (SecretsClient<Channel>, Streaming<ValueWanted>);

/// Lends the run those of the user's secrets that its manifest names and that come from commands, if there are any.
pub(crate) fn start(home: &Home, run: RunId, sealed: &SealedManifest) -> anyhow::Result<Option<Companion>> {
    let rules = sealed.requests().chain(sealed.engine.iter().flat_map(|engine| engine.requests()));
    let named: Vec<_> = rules.filter_map(HttpRule::secret).collect();
    let mut commands = match &sealed.survey.user_config {
        Some(directory) if !named.is_empty() => store::load(directory)?,
        _ => BTreeMap::new(),
    };
    commands.retain(|name, _| named.contains(&name.as_str()));
    if commands.is_empty() {
        return Ok(None);
    }
    wipe::start();
    let lender = Lender { home: home.clone(), run, evaluator: Evaluator::new(sealed.clone())?, commands };
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start a runtime")?;
    let loan = runtime.block_on(lender.lend_at_start()).context("cannot lend the run its secrets")?;
    let (stop, stopped) = oneshot::channel::<()>();
    Ok(Some(Companion::start(move || runtime.block_on(lender.serve(loan, stopped)), move || drop(stop))?))
}

impl Lender {
    async fn lend(&self) -> anyhow::Result<Loan> {
        let mut client = SecretsClient::new(connection::connect_if_running(&self.home).await?);
        let secrets = self.commands.values().map(|command| command.secret.clone()).collect();
        let wanted = connection::into_result(client.lend(LendRequest { run_id: self.run.to_string(), secrets }).await)?;
        Ok((client, wanted))
    }

    /// Also runs each command now, while it can still ask for a password at the terminal.
    async fn lend_at_start(&self) -> anyhow::Result<Loan> {
        let (mut client, wanted) = self.lend().await?;
        for name in self.commands.keys() {
            let request = self.answer(ValueWanted { name: name.clone(), rejected: false }, true).await;
            if !request.error.is_empty() {
                print_error(&format!("warning: cannot get the secret `{name}`: {}", request.error));
            }
            connection::into_result(client.supply(request).await)?;
        }
        Ok((client, wanted))
    }

    async fn serve(&self, mut loan: Loan, mut stopped: oneshot::Receiver<()>) {
        loop {
            let next = async {
                loop {
                    match loan.1.message().await {
                        Ok(Some(wanted)) => return self.answer(wanted, false).await,
                        Ok(None) | Err(_) => loan = self.lend_again().await,
                    }
                }
            };
            let request = tokio::select! {
                request = next => request,
                _ = &mut stopped => return,
            };
            // If the broker is gone, its stream ends too.
            let _ = loan.0.supply(request).await;
        }
    }

    /// Waits for the next broker.
    async fn lend_again(&self) -> Loan {
        loop {
            tokio::time::sleep(RECONNECT_INTERVAL).await;
            if let Ok(loan) = self.lend().await {
                return loan;
            }
        }
    }

    async fn answer(&self, ValueWanted { name, rejected }: ValueWanted, may_prompt: bool) -> SupplyRequest {
        let value = match self.commands.get(&name) {
            Some(stored) => command::run(stored, &self.evaluator, may_prompt).await,
            None => Err("it has not been lent".into()),
        };
        let request = SupplyRequest {
            run_id: self.run.to_string(),
            name,
            rejected,
            max_age_seconds: COMMAND_MAX_AGE_SECONDS,
            ..SupplyRequest::default()
        };
        match value {
            Ok(value) => SupplyRequest { value, ..request },
            Err(error) => SupplyRequest { error, ..request },
        }
    }
}
