//! The list of all verbs.

use std::sync::{Arc, LazyLock};

use crate::context::{Entry, Registry};
use crate::{
    capabilities, changes, files, history, http, jobs, messages, pipeline, processes, results, session, sockets, tools,
};

/// Every verb, in the order in which clients see them.
static ALL: LazyLock<Registry> = LazyLock::new(|| {
    let mut all = files::entries();
    all.extend(changes::entries());
    all.extend(processes::entries());
    all.extend(jobs::entries());
    all.extend(http::entries());
    all.extend(sockets::entries());
    all.extend(session::entries());
    all.extend(history::entries());
    all.extend(pipeline::entries());
    all.extend(results::entries());
    all.extend(messages::entries());
    all.extend(capabilities::entries());
    Registry { entries: all.into_iter().map(Arc::new).collect(), of_tool: tools::entry }
});

/// Returns every verb, for [`crate::Context::new`].
pub fn all() -> &'static Registry {
    &ALL
}

pub fn find(name: &str) -> Option<&'static Entry> {
    ALL.entries.iter().find(|entry| entry.spec.name == name).map(Arc::as_ref)
}

#[cfg(test)]
mod tests {
    use agsh_api::verb_spec::Object;
    use agsh_policy::verbs;
    use serde_json::Value;

    use super::*;

    #[test]
    fn all_schemas_together_are_small() {
        let size = |schema: &Object| Value::from(schema.clone()).to_string().len();
        let sizes: Vec<_> = ALL
            .entries
            .iter()
            .map(|entry| &entry.spec)
            .map(|spec| (&spec.name, size(&spec.input_schema) + size(&spec.output_schema)))
            .collect();
        assert!(sizes.iter().map(|(_, size)| size).sum::<usize>() < 20_000, "{sizes:?}");
    }

    #[test]
    fn a_manifest_can_give_each_verb_and_no_name_is_taken_twice() {
        for entry in &ALL.entries {
            let name = &entry.spec.name;
            assert!(verbs::names().any(|known| known == name), "{name}");
            assert!(std::ptr::eq(find(name).unwrap(), entry.as_ref()), "{name}");
        }
    }
}
