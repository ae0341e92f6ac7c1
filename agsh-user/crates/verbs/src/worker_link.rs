//! The broker's connections to a run's worker.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Mutex;

use agsh_api::async_socket::Socket;
use agsh_base::sync::lock;
use agsh_egress::Requester;
use agsh_jobs::job::{Done, Job, Reply};
use agsh_sys::clock;
use serde::de::DeserializeOwned;

use crate::origins::Origins;

pub struct WorkerLink {
    socket: PathBuf,
    /// An idle connection with the id of its thread, kept for the next job.
    idle: Mutex<Option<(Socket, Option<u32>)>>,
    pub origins: Origins,
}

impl WorkerLink {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, idle: Mutex::default(), origins: Origins::default() }
    }

    /// Runs a job that causes none of the kernel's events, and so needs no requester.
    pub async fn ask<T: DeserializeOwned>(&self, job: &Job) -> io::Result<(Done<T>, Vec<OwnedFd>)> {
        self.exchange(job, None, |_| {}).await
    }

    /// Runs `job` for `requester`, and returns its result with the descriptors that came with it. Dropping the future
    /// closes the connection, which cancels the job.
    pub async fn exchange<T: DeserializeOwned>(
        &self,
        job: &Job,
        requester: Option<Requester>,
        on_progress: impl Fn(&str),
    ) -> io::Result<(Done<T>, Vec<OwnedFd>)> {
        let since = clock::since_boot();
        let begin = |origin: u32| {
            if let Some(requester) = &requester {
                self.origins.begin(origin, since, requester.clone());
            }
        };
        let idle = lock(&self.idle).take();
        let (connection, mut thread) = match idle {
            Some(idle) => idle,
            None => (Socket::connect(&self.socket).await?, None),
        };
        if let Some(thread) = thread {
            begin(thread);
        }
        connection.send(job).await?;
        let mut is_reusable = true;
        loop {
            match connection.receive_with().await? {
                (Reply::Thread(id), _) => begin(*thread.insert(id)),
                (Reply::Progress(message), _) => on_progress(&message),
                (Reply::Closing, _) => is_reusable = false,
                (Reply::Done(done), fds) => {
                    if requester.is_some() {
                        let until = clock::since_boot();
                        if let Some(thread) = thread {
                            self.origins.end(thread, until);
                        }
                        if matches!(job, Job::Exec(_) | Job::ExecWithEnv(_) | Job::Start(_) | Job::StartWithEnv(_)) {
                            begin(done.origin);
                            self.origins.end(done.origin, until);
                        }
                    }
                    if is_reusable {
                        lock(&self.idle).get_or_insert((connection, thread));
                    }
                    return Ok((done, fds));
                }
            }
        }
    }
}
