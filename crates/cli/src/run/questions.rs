//! The socket on which a run that collects findings answers `softverbs expect` and the pytest plugin.
//!
//! A connection carries one line of JSON each way: a [`Question`], then `{"Ok":…}` or `{"Err":"…"}`.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use control::{Client, FaultSpec, Finding, LinkChoice, Role, RunId, Scope, Settings};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Ignored;
use super::audit::Audit;
use super::monitors::Monitors;
use crate::inspect::why;
use crate::list::List;
use crate::{fault, hosts, json};

/// The run forwards no signal while it waits for an asker, which may have been stopped.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// Adds to `--expect`.
    Expect(String),
    /// The plain spelling of each item of a value for `--ignore`.
    Spell(String),
    /// The findings since this was last asked, the pids of the processes that have a device open,
    /// and what those with the given pids would leak now.
    Findings(Vec<u32>),
    Fault(String),
    Why,
}

pub struct Questions {
    listener: UnixListener,
    settings: Settings,
    run: RunId,
}

fn address(run: RunId) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("softverbs-run-{run}"))
}

/// `None` if that run does not listen where we are, or is another user's.
pub fn ask(run: RunId, question: &Question) -> Result<Option<Value>> {
    let mut stream = match UnixStream::connect_addr(&address(run)?) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
        stream => stream?,
    };
    if !is_own_user(&stream)? {
        return Ok(None);
    }
    stream.write_all(json::line(question)?.as_bytes())?;
    let answer: Result<_, String> =
        serde_json::from_reader(stream).context("the run has not answered")?;
    answer.map(Some).map_err(|cause| anyhow!(cause))
}

fn is_own_user(stream: &UnixStream) -> Result<bool> {
    Ok(os::unix::peer_uid(stream)? == rustix::process::geteuid().as_raw())
}

impl Questions {
    pub fn open(settings: &Settings) -> Result<Self> {
        let run = settings.run.context("there is no run")?;
        let listener = UnixListener::bind_addr(&address(run)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, settings: settings.clone(), run })
    }

    /// Answers one who is waiting.
    pub fn serve(&self, audit: &mut Audit, monitors: &mut Monitors) {
        if let Ok((stream, _)) = self.listener.accept() {
            // The asker sees the connection close.
            let _ = self.converse(stream, audit, monitors);
        }
    }

    fn converse(
        &self,
        mut stream: UnixStream,
        audit: &mut Audit,
        monitors: &mut Monitors,
    ) -> Result<()> {
        ensure!(is_own_user(&stream)?);
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let mut line = String::new();
        BufReader::new(&stream).read_line(&mut line)?;
        let answer = self.answer(serde_json::from_str(&line)?, audit, monitors);
        Ok(stream.write_all(json::line(&answer.map_err(|it| format!("{it:#}")))?.as_bytes())?)
    }

    fn answer(
        &self,
        question: Question,
        audit: &mut Audit,
        monitors: &mut Monitors,
    ) -> Result<Value> {
        let parse = |text: String| {
            text.parse::<List<Ignored>>()
                .map_err(|cause| anyhow!("{text:?} is no finding: {cause}"))
        };
        Ok(match question {
            Question::Expect(text) => {
                // It would hold for every later test too.
                ensure!(
                    !audit.is_for_pytest(),
                    "under pytest, mark the test with softverbs_expect({text:?}) instead"
                );
                // What has happened already was not expected.
                monitors.flush(|event| audit.hear(event))?;
                audit.expect(parse(text)?);
                Value::Null
            }
            Question::Spell(text) => parse(text)?.iter().map(Ignored::to_string).collect(),
            Question::Findings(holders) => {
                let (pids, held) = self.census(&holders)?;
                let held: Vec<_> = held.iter().map(|it| audit.describe(it)).collect();
                monitors.flush(|event| audit.hear(event))?;
                json!({"findings": audit.hand_over(), "pids": pids, "held": held})
            }
            Question::Fault(text) => self.inject(text)?.into(),
            Question::Why => {
                let hosts = hosts::all(&self.settings, Scope::Run(self.run))?;
                why::explain(&self.settings, &hosts)?.into()
            }
        })
    }

    fn census(&self, holders: &[u32]) -> Result<(Vec<u32>, Vec<Finding>)> {
        let (mut pids, mut held) = (Vec::new(), Vec::new());
        Client::connect(&self.settings)?.for_each_member(|member| -> Result<()> {
            let it = &member.profile;
            if it.role == Role::Process && it.is_in(Scope::Run(self.run)) {
                pids.push(it.owner.pid);
                if holders.contains(&it.owner.pid) {
                    held.extend(member.records()?.leaks(&it.owner, "the end", |_| true));
                }
            }
            Ok(())
        })?;
        Ok((pids, held))
    }

    fn inject(&self, text: String) -> Result<()> {
        // A test would pass without having met the fault.
        ensure!(
            self.settings.link == LinkChoice::Udp
                || !text.parse().is_ok_and(|spec: FaultSpec| spec.needs_packets()),
            "{text} spares shared memory, so mark the test with softverbs_run(\"--link udp\")"
        );
        let request = fault::Request::for_own_run(text, self.settings.seed.unwrap_or_default());
        request.perform(&self.settings)?.map_err(|mistake| anyhow!(mistake))
    }
}

impl AsFd for Questions {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}
