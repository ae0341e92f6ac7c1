//! Implements [`BrokerClient`] over gRPC, for `agsh-launch`.

use agsh_agents::Login;
use agsh_api::proto::ListIdentitiesRequest;
use agsh_api::proto::identities_client::IdentitiesClient;
use agsh_base::home::Home;
use agsh_changes::evidence::LogReader;
use agsh_ipc::run::{Agent, RunId};
use agsh_launch::prompt::Attendance;
use agsh_launch::{BrokerClient, Companion, Ended};
use agsh_manifest::agent::{self, Tier};
use agsh_policy::SealedManifest;
use anyhow::{Context as _, bail};

use crate::changes::log::GrpcLog;
use crate::{attendance, connection, footer, lender};

pub(crate) struct GrpcBroker;

impl BrokerClient for GrpcBroker {
    fn cap_to_identity(&self, home: &Home, name: &str, sealed: &mut SealedManifest) -> anyhow::Result<Agent> {
        let known = connection::block_on(async {
            let mut service = IdentitiesClient::new(connection::connect_if_running(home).await?);
            connection::into_result(service.list(ListIdentitiesRequest::default()).await)
        })??;
        let Some(identity) = known.identities.into_iter().find(|identity| identity.name == name) else {
            bail!(
                "there is no identity `{name}`; `agsh identity genesis` makes the first ones, and \
                 `agsh identity list` shows them"
            );
        };
        let tier =
            Tier::parse(&identity.tier).with_context(|| format!("`{name}` is a person, and a run is an agent"))?;
        agent::cap(sealed, tier, identity.autonomy);
        Ok(Agent { uid: identity.uid, name: identity.name })
    }

    fn lend_secrets(
        &self,
        home: &Home,
        run: RunId,
        sealed: &SealedManifest,
        logins: Vec<Login>,
    ) -> anyhow::Result<Option<Companion>> {
        lender::service::start(home, run, sealed, logins)
    }

    fn attend(&self, home: &Home, run: RunId) -> Option<Attendance> {
        attendance::start(home, run).ok()
    }

    fn log_reader(&self, home: &Home) -> Box<dyn LogReader> {
        Box::new(GrpcLog { home: home.clone(), may_start_services: false })
    }

    fn read_denials(&self, home: &Home, run: RunId) -> anyhow::Result<agsh_launch::DenialReport> {
        crate::connection::block_on(crate::denial_report::read(home, run))?
    }

    fn show_footer(&self, home: &Home, ended: &Ended) {
        footer::show(home, ended);
    }
}
