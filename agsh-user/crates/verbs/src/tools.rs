//! The verbs that call the tools of outside MCP servers.

use std::sync::Arc;

use agsh_api::verb_spec::Object;
use agsh_base::text;
use agsh_policy::{ToolServer, split_tool_verb};
use agsh_tools::bounds::{self, Violation};
use agsh_tools::results::{self, TEXT, ToolResult};
use agsh_tools::{Server, Tool, ToolError};
use futures_util::FutureExt as _;

use crate::answer::Answer;
use crate::context::{Call, ChangeLabel, Context, Entry, Prepared};
use crate::failure::Failure;
use crate::fan_out;
use crate::refusal::Refusal;

/// The fields that agsh adds to a result. A result that has one of its own is put beneath `result`.
const ADDED_FIELDS: [&str; 3] = ["cut", "handle", "suggested_next"];

pub(crate) fn entry(rules: &ToolServer, tool: &Tool) -> Entry {
    let mut spec = tool.spec(rules);
    bounds::narrow_schema(rules, tool, &mut spec.input_schema);
    Entry {
        spec,
        logged: &[],
        list: None,
        item: "",
        allowed_at_limit: true,
        restore: None,
        setting: None,
        parse: prepare,
    }
}

impl Context {
    /// Starts the run's servers, and waits a while for their tools.
    pub async fn warm_up_servers(&self) {
        self.services.servers.warm_up(self.record.sealed.servers.keys(), &self.services.run_egress).await;
    }

    /// If `verb` is of a server that the run may call, waits until that has listed its tools.
    pub async fn load_tools(&self, verb: &str) -> Result<(), Failure> {
        let Some((name, server)) = self.server_of(verb) else { return Ok(()) };
        if self.evaluator().sealed().has_verb(verb)
            && self.check_switches(verb).is_ok()
            && let Err(error) = server.load(&self.services.run_egress).await
        {
            return Err(failure(name, &server, error).await);
        }
        Ok(())
    }

    fn server_of<'a>(&self, verb: &'a str) -> Option<(&'a str, Arc<Server>)> {
        let (name, _) = split_tool_verb(verb)?;
        Some((name, Arc::clone(self.services.servers.get(name)?)))
    }
}

fn prepare(entry: &Entry, context: &Context, arguments: &Object) -> Result<Prepared, Failure> {
    let verb = &entry.spec.name;
    let gone = || Failure::Error(format!("the server no longer has {verb}"));
    let (name, server) = context.server_of(verb).ok_or_else(gone)?;
    let all = server.tools();
    let tool = all.iter().find(|tool| tool.verb == *verb).cloned().ok_or_else(gone)?;
    let rules = context.record.sealed.servers.get(name).ok_or_else(gone)?;
    let mut arguments = arguments.clone();
    let target = bounds::apply(rules, &tool, &all, &mut arguments).map_err(|Violation { key, why }| {
        let rule = format!("{}: servers.{name}.arguments \"{key}\"", rules.origin);
        Refusal::ungrantable("argument", "call", verb.clone(), &rule, &format!("{why} ({rule})"))
    })?;
    let may_change_files = rules.rule().is_none() && !entry.spec.read_only;
    let change = may_change_files.then(|| ChangeLabel { text: text::clip(&target), path: String::new() });
    let name = name.to_owned();
    let work = move |call: Call| async move { call_tool(&call, &name, &server, tool, arguments).await }.boxed();
    // The server has a timeout of its own, which does not count the wait for the calls before this one.
    Ok(Prepared {
        target,
        timeout: Some(fan_out::TIMEOUT),
        handles_deadline: false,
        only_reads: false,
        change,
        work: Box::new(work),
    })
}

async fn call_tool(
    call: &Call,
    name: &str,
    server: &Arc<Server>,
    tool: Arc<Tool>,
    arguments: Object,
) -> Result<Answer, Failure> {
    let result = server.call(&call.services.run_egress, tool, arguments).await;
    let ToolResult { mut fields, media } =
        match result.and_then(|result| results::read(result).map_err(ToolError::Answered)) {
            Ok(result) => result,
            Err(error) => return Err(failure(name, server, error).await),
        };
    if call.is_step {
        return Ok(Answer { fields, ..Answer::default() });
    }
    if ADDED_FIELDS.iter().any(|field| fields.contains_key(*field)) {
        fields = Object::from_iter([("result".into(), fields.into())]);
    }
    let is_text = fields.len() == 1 && fields.get(TEXT).is_some_and(serde_json::Value::is_string);
    Ok(Answer { list: results::list_field(&fields, None).map(Into::into), fields, is_text, media, hints: Vec::new() })
}

async fn failure(name: &str, server: &Server, error: ToolError) -> Failure {
    if let ToolError::Denied(decision) = error {
        return Refusal::by_rule("request", *decision).into();
    }
    let message = match error {
        ToolError::Answered(_) => format!("the server {name} reported an error"),
        _ => format!(
            "the server {name} failed: {}. The next call starts it anew, and this one may have taken effect",
            error.cause()
        ),
    };
    let denials =
        server.denials().await.into_iter().map(|denial| format!("In the sandbox of [servers.{name}], {denial}"));
    // The denials come first, since a long message is cut at its end.
    let parts: Vec<_> = denials.chain([error.detail().into()]).filter(|part| !part.is_empty()).collect();
    if parts.is_empty() { Failure::Error(message) } else { Failure::Quoting { message, detail: parts.join("\n") } }
}
