# `cargo xtask package` lays the files out in agsh_root, so nothing is built or stripped here.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _buildhost localhost

Name: agsh
Version: %{agsh_version}
Release: 1
Summary: Shell for AI agents, held to a manifest by the kernel
License: MIT OR Apache-2.0
Requires(post): /usr/bin/systemd-sysusers, /usr/bin/systemd-tmpfiles
Recommends: ca-certificates

%description
A run declares what it needs in a manifest. The agent works through typed MCP
verbs, and BPF-LSM programs hold every process of the run to the same manifest.
Every call and denial goes into a hash-chained log, which is exported as OCSF.

%install
mkdir -p '%{buildroot}'
cp -a '%{agsh_root}/.' '%{buildroot}'
mv '%{buildroot}/usr/share/zsh/vendor-completions' '%{buildroot}/usr/share/zsh/site-functions'

%files
%dir /etc/agsh
%dir /etc/agsh/roles
%config(noreplace) /etc/agsh/daemon.toml
/usr/bin/agsh*
/usr/lib/systemd/system/agsh.*
/usr/lib/sysusers.d/agsh.conf
/usr/lib/tmpfiles.d/agsh.conf
/usr/share/agsh
/usr/share/bash-completion/completions/agsh
/usr/share/fish/vendor_completions.d/agsh.fish
/usr/share/zsh/site-functions/_agsh
%doc /usr/share/doc/agsh
%doc /usr/share/man/man1/agsh*

%post
systemd-sysusers agsh.conf
systemd-tmpfiles --create agsh.conf
# On a host that ran agsh without the package, the broker's files belong to uid 60917. Root's files must stay root's.
chown -R -P --from=60917 agsh:agsh /var/lib/agsh
# The argument is 1 for a first installation.
if [ "$1" = 1 ] && command -v systemctl >/dev/null; then
  systemctl --quiet enable agsh.socket agsh.service
fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
  # The sockets stay open during the restart, so clients wait. Live runs stay in their sandboxes.
  if systemctl --quiet is-enabled agsh.socket || systemctl --quiet is-active agsh.socket; then
    { systemctl start agsh.socket && systemctl restart agsh.service; } ||
      echo "agsh's services did not start; see journalctl -u agsh" >&2
  fi
fi

%preun
# The argument is 0 for a removal, which keeps the log and ends no run.
if [ "$1" = 0 ] && command -v systemctl >/dev/null; then
  systemctl --quiet disable agsh.socket agsh.service || :
  if [ -d /run/systemd/system ]; then systemctl stop agsh.socket agsh.service || :; fi
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi
