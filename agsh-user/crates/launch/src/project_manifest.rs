//! Chooses the manifest for an agent's command, for which the user has named none.

use std::path::Path;

use agsh_base::output::print_error;
use agsh_policy::Source;
use agsh_project::starter::{self, FILE_NAME};
use agsh_project::trust;

/// Returns the workspace's `agsh.toml` if the user trusts it, and otherwise what `agsh init` would write.
pub(crate) fn choose(workspace: &Path, config: &Path) -> anyhow::Result<Source> {
    let path = workspace.join(FILE_NAME);
    // Only a regular file is opened, since a pipe would block.
    if path.is_file() {
        if let Ok(manifest) = Source::read(&path)
            && trust::is_trusted(config, &manifest)?
        {
            return Ok(manifest);
        }
        print_error(&format!("{FILE_NAME} is new or has changed, and is not used; read it, then run `agsh trust`"));
    }
    Ok(Source::new("the default manifest".into(), &starter::manifest(&starter::roles_for(workspace))))
}
