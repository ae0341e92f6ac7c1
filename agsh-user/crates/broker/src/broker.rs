//! The state that all parts of the broker share.

use std::sync::{Arc, Mutex};

use agsh_audit::{Exporters, Log};
use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_egress::Egress;
use agsh_ipc::batch::FromBroker;
use agsh_redact::{DigestKey, Redactor};
use agsh_summaries::Summarizer;
use agsh_tools::Pins;
use tokio::sync::mpsc;

use crate::chat::service::Chats;
use crate::connections::OpenConnections;
use crate::enforcer_client::EnforcerClient;
use crate::identities::service::Identities;
use crate::log_readers::LogReaders;
use crate::manifest_info::ManifestCache;
use crate::messages::service::Messages;
use crate::policy_watch::PolicyWatch;
use crate::requests::service::Requests;
use crate::run_table::RunTable;
use crate::signing_state::Signing;
use crate::switches::Switches;
use crate::triggers::service::Triggers;

pub(crate) struct Broker {
    pub home: Home,
    pub log: Log,
    pub redactor: Arc<Redactor>,
    pub exporters: Exporters,
    pub connections: OpenConnections,
    /// Whether the human door has a TCP listener.
    pub has_listeners: bool,
    pub policy_watch: PolicyWatch,
    pub signing: Signing,
    pub enforcer: Arc<EnforcerClient>,
    pub runs: Arc<RunTable>,
    /// Becomes true once `runs` holds every live run. Until then, a budget may lack what a descendant has spent.
    pub runs_restored: tokio::sync::watch::Sender<bool>,
    pub manifests: ManifestCache,
    pub summarizer: Mutex<Summarizer>,
    pub egress: Arc<Egress>,
    pub readers: Arc<LogReaders>,
    pub identities: Arc<Identities>,
    pub messages: Arc<Messages>,
    pub requests: Arc<Requests>,
    pub triggers: Arc<Triggers>,
    pub chats: Chats,
    pub switches: Arc<Switches>,
    pub pins: Arc<Pins>,
    /// Held while a pause or a resume is logged and sent to the enforcer, so that both see the same order.
    pub pause_lock: tokio::sync::Mutex<()>,
    /// Why the BPF hooks are unreliable, if they are. While this is set, no run of the bpf tier can be resumed.
    pub hook_fault: Mutex<Option<String>>,
}

impl Broker {
    pub(crate) fn open(home: Home, egress: Egress, outbox: mpsc::UnboundedSender<FromBroker>) -> Result<Self> {
        let log = Log::open(&home.log()).context("cannot open the log")?;
        let egress = Arc::new(egress);
        let redactor = Arc::new(Redactor::new(Arc::clone(&egress), DigestKey::open(&home.state)?));
        let log = log.redacted_by(Arc::clone(&redactor) as _);
        let enforcer = Arc::new(EnforcerClient::new(outbox));
        let runs = Arc::new(RunTable::default());
        let readers = Arc::new(LogReaders::new(&log));
        let identities = Arc::new(Identities::open(&home.state, &log, &runs).context("cannot load the identities")?);
        let messages = Arc::new(Messages::open(&home.state, &log, &runs).context("cannot load the messages")?);
        Ok(Self {
            requests: Arc::new(Requests::new(&home, &log, &runs, &enforcer, &identities)),
            triggers: Arc::new(Triggers::new(&home, &log, &runs, &readers)),
            chats: Chats::new(&home, &log, &identities),
            switches: Arc::new(Switches { log: log.clone(), runs: Arc::clone(&runs), enforcer: Arc::clone(&enforcer) }),
            pins: Arc::new(Pins::new(&home.state)),
            exporters: Exporters::default(),
            connections: OpenConnections::default(),
            has_listeners: false,
            policy_watch: PolicyWatch::default(),
            signing: Signing::default(),
            runs_restored: tokio::sync::watch::Sender::new(false),
            manifests: ManifestCache::default(),
            summarizer: Mutex::default(),
            pause_lock: tokio::sync::Mutex::default(),
            hook_fault: Mutex::default(),
            home,
            log,
            redactor,
            enforcer,
            runs,
            egress,
            readers,
            identities,
            messages,
        })
    }
}
