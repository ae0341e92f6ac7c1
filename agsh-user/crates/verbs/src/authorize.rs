//! Decides whether a run may call a verb: by its manifest, its switches and, for a server's tool, its pin and autonomy.

use std::sync::Arc;

use agsh_api::rules::BUILT_IN;
use agsh_base::text;
use agsh_ipc::run::Tier;
use agsh_policy::{SealedManifest, split_tool_verb};

use crate::context::{Context, Entry};
use crate::refusal::Refusal;

/// The verbs that hand data to a program or a socket.
const FOR_PROGRAMS: [&str; 6] = ["exec_command", "start_job", "write_job", "spawn_agent", "open_socket", "socket_send"];

impl Context {
    /// Returns the entry of `verb`, or a refusal if the run does not hold it.
    pub fn authorize(&self, verb: &str) -> Result<Arc<Entry>, Box<Refusal>> {
        let evaluator = self.evaluator();
        let sealed = evaluator.sealed();
        let entry = self.find_verb(verb);
        let not_held = |exists| Box::new(Refusal::verb_not_held(&text::clip(verb), exists, &self.verb_names()));
        if !sealed.has_verb(verb) {
            return Err(not_held(entry.is_some()));
        }
        self.check_switches(verb)?;
        let Some((name, rules)) = split_tool_verb(verb).and_then(|(name, _)| sealed.servers.get_key_value(name)) else {
            return entry.ok_or_else(|| not_held(false));
        };
        let refuse = |rule: &str, why: &str| Box::new(Refusal::ungrantable("call", "call", verb.into(), rule, why));
        let Some(entry) = entry else {
            if self.services.servers.get(name).is_some_and(|server| server.withholds(verb)) {
                let why = "the tool is new, or has changed since its server was first trusted. Outside the run, a person \
                    can read the change with `agsh tools`, and accept it.";
                return Err(refuse(BUILT_IN, why));
            }
            return Err(not_held(false));
        };
        let (needed, held) = (rules.autonomy_for(entry.spec.read_only), sealed.limits.autonomy());
        if needed > held {
            let kind =
                if rules.uses_secret { "its server acts with a secret" } else { "it is not known to be read-only" };
            let why = format!("{kind}, so it takes autonomy {needed}, and the run has {held}.");
            return Err(refuse(&format!("autonomy = {held}"), &why));
        }
        Ok(entry)
    }

    /// Refuses a verb that a switch has taken.
    pub(crate) fn check_switches(&self, verb: &str) -> Result<(), Box<Refusal>> {
        let evaluator = self.evaluator();
        let checked = evaluator.check_verb(verb, |index| self.escapes(evaluator.sealed(), verb, index));
        checked.map_err(|decision| Box::new(Refusal::by_rule("call", *decision)))
    }

    /// Whether `verb` hands data to a process that the kernel does not hold to the switch with this index.
    fn escapes(&self, sealed: &SealedManifest, verb: &str, index: usize) -> bool {
        let is_landlock = self.record.tier == Tier::Landlock;
        let server = split_tool_verb(verb).and_then(|(name, _)| sealed.servers.get(name));
        let is_unheld = match server {
            Some(server) => server.rule().is_none() && (is_landlock || index >= self.services.servers.switches),
            None => is_landlock && FOR_PROGRAMS.contains(&verb),
        };
        is_unheld && sealed.switches.get(index).is_none_or(|switch| switch.loss.concerns_programs())
    }
}
