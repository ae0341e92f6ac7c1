//! Signing with gpg, through the agent's extra socket. That socket is made for other machines: it signs and decrypts,
//! and refuses to export a key or to change the agent's settings.

use std::path::Path;

use anyhow::Context as _;

use crate::keys::access::Keys;
use crate::project::Project;
use crate::tool::Tool;

pub(super) fn add_signing(keys: &mut Keys, project: &Project) -> anyhow::Result<()> {
    let Some((gpg, gpgconf)) = Tool::find(project, &["gpg"]).zip(Tool::find(project, &["gpgconf"])) else {
        return Ok(());
    };
    // gpg would create the directory.
    if !Path::new(gpgconf.output(&["--list-dirs", "homedir"])?.trim()).is_dir() {
        return Ok(());
    }
    // This also starts the agent.
    let listed = gpg.output(&["--batch", "--with-colons", "--list-secret-keys"])?;
    let fingerprints: Vec<_> = listed.lines().filter_map(|line| line.strip_prefix("fpr:")?.split(':').nth(8)).collect();
    if fingerprints.is_empty() {
        return Ok(());
    }
    let socket = gpgconf.output(&["--list-dirs", "agent-extra-socket"])?;
    let socket = keys.grant_socket(project, socket.trim().as_ref()).context("your gpg agent has no extra socket")?;
    let public_keys = gpg.run(&[&["--batch", "--export"], &fingerprints[..]].concat(), "")?.output;
    keys.add_file("gpg/public.gpg", public_keys);
    // gpg follows this file as it would a link, and a link's own path could be too long for a socket.
    keys.add_file("gpg/S.gpg-agent", format!("%Assuan%\nsocket={socket}\n"));
    keys.add_file("gpg/gpg.conf", "no-autostart\nno-default-keyring\nkeyring public.gpg\ntrust-model always\n");
    keys.rules.env.insert("GNUPGHOME".into(), keys.directory.join("gpg").to_string_lossy().into_owned());
    Ok(())
}
