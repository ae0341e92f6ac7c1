//! Each test confines a thread of its own, and tries from there what a broker that was taken over would.

use std::fs;
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream, ToSocketAddrs as _};
use std::path::Path;
use std::process::Command;

use agsh_ipc::settings::{Destination, Rotation};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::unistd::{User, geteuid};

use super::*;

/// `attempts` gets a directory that has an installation, and a directory `other` in which an
/// exporter's directory does not exist yet.
fn confined(attempts: impl FnOnce(&Path) + Send) {
    let directory = tempfile::tempdir().unwrap();
    let top = directory.path();
    let home = Home::at(top);
    for made in [&home.config, &home.state, &home.trust(), &top.join("other")] {
        fs::create_dir_all(made).unwrap();
        fs::write(made.join("file"), "text").unwrap();
    }
    let rotation = Rotation { path: top.join("other/export/events.jsonl"), max_bytes: 1 << 20, keep: 1 };
    let settings = Settings { exporters: [("a".into(), Destination::File(rotation))].into(), ..Settings::default() };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            confine_broker(&home, &settings).unwrap();
            attempts(top);
        });
    });
}

#[track_caller]
fn assert_denied<T: std::fmt::Debug>(result: std::io::Result<T>) {
    assert_eq!(result.unwrap_err().kind(), ErrorKind::PermissionDenied);
}

#[test]
fn the_broker_writes_only_its_state_and_its_exports() {
    confined(|top| {
        for allowed in ["state", "run/door/trust", "other/export"] {
            fs::create_dir(top.join(allowed).join("new")).unwrap();
            fs::write(top.join(allowed).join("file"), "changed").unwrap();
            fs::remove_file(top.join(allowed).join("file")).unwrap();
        }
        for denied in ["etc", "other"] {
            assert_denied(fs::create_dir(top.join(denied).join("new")));
            assert_denied(fs::write(top.join(denied).join("file"), "changed"));
            assert_denied(fs::remove_file(top.join(denied).join("file")));
        }
    });
}

#[test]
fn the_broker_reads_the_hosts_settings_and_nothing_in_its_users_home() {
    let private = tempfile::NamedTempFile::new_in(User::from_uid(geteuid()).unwrap().unwrap().dir).unwrap();
    confined(|top| {
        assert_eq!(fs::read(top.join("etc/file")).unwrap(), b"text");
        assert!(User::from_name("root").unwrap().is_some());
        assert!(("localhost", 1).to_socket_addrs().is_ok());
        assert_denied(fs::read(private.path()));
    });
}

#[test]
fn the_broker_executes_only_itself() {
    confined(|_| {
        assert!(Command::new("/proc/self/exe").arg("--list").output().unwrap().status.success());
        assert_denied(Command::new("/bin/true").status());
    });
}

#[test]
fn the_broker_connects_but_opens_no_listener_and_no_namespace() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    confined(|_| {
        TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert!(TcpListener::bind("127.0.0.1:0").is_err());
        assert_eq!(socket(AddressFamily::Packet, SockType::Raw, SockFlag::empty(), None).err(), Some(Errno::ENOSYS));
        assert_eq!(unshare(CloneFlags::empty()), Err(Errno::ENOSYS));
    });
}

#[test]
fn a_jq_filter_loses_the_files_that_the_broker_has() {
    confined(|top| {
        assert!(fs::read(top.join("state/file")).is_ok());
        confine_jq().unwrap();
        assert_denied(fs::read(top.join("state/file")));
        assert_denied(fs::remove_file(top.join("state/file")));
    });
}

#[test]
fn a_link_beside_an_excluded_directory_does_not_grant_it() {
    let directory = tempfile::tempdir().unwrap();
    let top = directory.path();
    for name in ["usr", "var/home", "var/lib"] {
        fs::create_dir_all(top.join(name)).unwrap();
    }
    std::os::unix::fs::symlink("var/home", top.join("home")).unwrap();
    let mut granted = files::all_but(top, &[top.join("var/home")]);
    granted.sort();
    assert_eq!(granted, [top.join("usr"), top.join("var/lib")]);
}
