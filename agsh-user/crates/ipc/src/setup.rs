//! What the enforcer and a new worker exchange while the sandbox is built.
//!
//! Both ends are always of the same build, so these messages can change freely.

use std::fs::File;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use agsh_base::error::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::account::Account;
use crate::capacity::Capacity;
use crate::rules::Rules;
use crate::run::{RunId, Tier};

/// Describes the sandbox to build. The enforcer's first message is the pair of this and an [`FdLayout`], and carries
/// the flattened [`WorkerFds`].
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub run: RunId,
    pub account: Account,
    pub rules: Rules,
    /// The directories of which the run gets an empty copy of its own, such as `/tmp`.
    pub private: Vec<PathBuf>,
    /// The paths inside `private` directories at which the host's files stay visible.
    pub kept: Vec<PathBuf>,
    /// The host's capacity, from which default limits are derived.
    pub capacity: Capacity,
    pub tier: Tier,
    /// Whether seccomp must refuse user namespaces, because no hook was seen to deny them on this kernel.
    pub filters_user_namespaces: bool,
    /// Whether the run needs a pty.
    pub terminal: bool,
    /// The address of the run's gateway, if it has one.
    pub gateway: Option<SocketAddrV4>,
    /// The file of certificates that the broker writes for a run with a proxy.
    pub trust_file: Option<PathBuf>,
}

/// The worker's reply once its mounts are in place. It carries a descriptor of each private directory that is a tmpfs.
#[derive(Serialize, Deserialize)]
pub struct Prepared {
    /// The run's `/proc/self/mountinfo`.
    pub mountinfo: ByteBuf,
    /// The parts of the manifest that the run's tier cannot enforce.
    pub not_enforced: Vec<String>,
}

/// The descriptors that the enforcer passes to a new worker.
pub struct WorkerFds {
    /// The worker's end of its socket to the run's caller.
    pub control: UnixStream,
    /// The listener on which the worker accepts the broker's connections.
    pub listener: UnixListener,
    /// The file in which the worker records how the run ended, open for appending.
    pub ending: File,
    /// Set for a child run.
    pub parent: Option<ParentFds>,
    /// Set for a run that has a gateway.
    pub gateway: Option<GatewayFds>,
}

/// What a child's worker watches in order to end with its parent.
pub struct ParentFds {
    /// A pidfd of the parent's worker.
    pub worker: OwnedFd,
    /// The parent's ending file, open for reading.
    pub ending: File,
}

pub struct GatewayFds {
    /// The listener on which each broker asks the worker for `sockets`.
    pub listener: UnixListener,
    /// The gateway's TCP listener, followed in the bpf tier by its UDP socket.
    pub sockets: Vec<OwnedFd>,
}

/// Says which optional parts a flattened [`WorkerFds`] has.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FdLayout {
    has_parent: bool,
    /// The number of the gateway's sockets, if there is a gateway.
    gateway_sockets: Option<usize>,
}

impl WorkerFds {
    /// Turns the descriptors into the plain list that `SCM_RIGHTS` carries. Only this function and [`Self::restore`]
    /// know their order.
    pub fn flatten(self) -> (FdLayout, Vec<OwnedFd>) {
        let Self { control, listener, ending, parent, gateway } = self;
        let layout = FdLayout {
            has_parent: parent.is_some(),
            gateway_sockets: gateway.as_ref().map(|gateway| gateway.sockets.len()),
        };
        let mut fds = vec![control.into(), listener.into(), ending.into()];
        if let Some(ParentFds { worker, ending }) = parent {
            fds.push(worker);
            fds.push(ending.into());
        }
        if let Some(GatewayFds { listener, sockets }) = gateway {
            fds.push(listener.into());
            fds.extend(sockets);
        }
        (layout, fds)
    }

    /// Reverses [`Self::flatten`]. Fails unless `fds` has exactly the length that `layout` implies, since the kernel
    /// drops descriptors that the receiver has no room for.
    pub fn restore(layout: FdLayout, fds: Vec<OwnedFd>) -> Result<Self> {
        let mut fds = fds.into_iter();
        let mut next = || fds.next().ok_or_else(|| Error::new("the set-up lacks a descriptor"));
        let control = next()?.into();
        let listener = next()?.into();
        let ending = next()?.into();
        let mut restored = Self { control, listener, ending, parent: None, gateway: None };
        if layout.has_parent {
            let worker = next()?;
            let ending = next()?.into();
            restored.parent = Some(ParentFds { worker, ending });
        }
        if let Some(count) = layout.gateway_sockets {
            let listener = next()?.into();
            let sockets = (0..count).map(|_| next()).collect::<Result<_>>()?;
            restored.gateway = Some(GatewayFds { listener, sockets });
        }
        if fds.next().is_some() {
            return Err(Error::new("the set-up has too many descriptors"));
        }
        Ok(restored)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsRawFd, RawFd};

    use super::*;

    fn any_fd<T: From<OwnedFd>>() -> T {
        OwnedFd::from(File::open("/dev/null").unwrap()).into()
    }

    fn sample(has_parent: bool, gateway_sockets: Option<usize>) -> WorkerFds {
        WorkerFds {
            control: any_fd(),
            listener: any_fd(),
            ending: any_fd(),
            parent: has_parent.then(|| ParentFds { worker: any_fd(), ending: any_fd() }),
            gateway: gateway_sockets
                .map(|count| GatewayFds { listener: any_fd(), sockets: (0..count).map(|_| any_fd()).collect() }),
        }
    }

    fn numbers_by_name(fds: &WorkerFds) -> Vec<(&'static str, RawFd)> {
        let mut named: Vec<(_, &dyn AsRawFd)> =
            vec![("control", &fds.control), ("listener", &fds.listener), ("ending", &fds.ending)];
        if let Some(parent) = &fds.parent {
            named.push(("parent.worker", &parent.worker));
            named.push(("parent.ending", &parent.ending));
        }
        if let Some(gateway) = &fds.gateway {
            named.push(("gateway.listener", &gateway.listener));
            for socket in &gateway.sockets {
                named.push(("gateway.sockets", socket));
            }
        }
        named.into_iter().map(|(name, fd)| (name, fd.as_raw_fd())).collect()
    }

    #[test]
    fn each_descriptor_is_restored_under_its_own_name() {
        for has_parent in [false, true] {
            for gateway_sockets in [None, Some(1), Some(2)] {
                let fds = sample(has_parent, gateway_sockets);
                let expected = numbers_by_name(&fds);
                let (layout, list) = fds.flatten();
                assert_eq!(numbers_by_name(&WorkerFds::restore(layout, list).unwrap()), expected);
            }
        }
    }

    #[test]
    fn a_list_of_the_wrong_length_is_refused() {
        for len in (0..8).chain([9]) {
            let (layout, mut list) = sample(true, Some(2)).flatten();
            list.resize_with(len, any_fd);
            assert!(WorkerFds::restore(layout, list).is_err(), "{len}");
        }
    }
}
