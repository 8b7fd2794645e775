//! The socket on which a run that collects findings answers `softverbs expect` and the pytest plugin.
//!
//! A connection carries one message each way. The first is a [`Question`] in JSON. An answer can be
//! longer than any message, so the second brings a file, which has `{"Ok":…}` or `{"Err":"…"}`.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow, ensure};
use control::{Client, FaultSpec, Finding, LinkChoice, Role, RunId, Scope, Settings};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Ignored;
use super::audit::Audit;
use super::monitors::Monitors;
use crate::askers::Askers;
use crate::inspect::why;
use crate::list::List;
use crate::{fault, hosts, json};

const LONGEST_QUESTION: usize = 1 << 16;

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
    askers: Askers,
    settings: Settings,
    run: RunId,
}

fn socket_name(run: RunId) -> String {
    format!("softverbs-run-{run}")
}

/// `None` if that run does not listen where we are, or is another user's.
pub fn ask(run: RunId, question: &Question) -> Result<Option<Value>> {
    let Some(socket) = os::unix::connect(&socket_name(run))? else { return Ok(None) };
    if !is_own_user(&socket)? {
        return Ok(None);
    }
    os::unix::send(&socket, &serde_json::to_vec(question)?, &[])?;
    os::poller::await_input([socket.as_fd()], None)?;
    let reply = os::unix::receive(&socket, &mut [0]).ok().flatten();
    let file = reply.and_then(|it| it.fds?.pop()).context("the run has not answered")?;
    let answer: Result<_, String> = serde_json::from_reader(BufReader::new(File::from(file)))?;
    answer.map(Some).map_err(|cause| anyhow!(cause))
}

fn is_own_user(socket: &OwnedFd) -> Result<bool> {
    Ok(os::unix::peer_uid(socket)? == rustix::process::geteuid().as_raw())
}

impl Questions {
    pub fn open(settings: &Settings) -> Result<Self> {
        let run = settings.run.context("there is no run")?;
        let listener = os::unix::listen(&socket_name(run))?.context("the run's socket is taken")?;
        Ok(Self { askers: Askers::new(listener), settings: settings.clone(), run })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.askers.descriptors()
    }

    /// Answers those who have asked.
    pub fn serve(&mut self, audit: &mut Audit, monitors: &mut Monitors) {
        for asker in self.askers.take_ready() {
            // After an error, the asker sees the connection close.
            let _ = self.reply(&asker, audit, monitors);
        }
    }

    fn reply(&self, asker: &OwnedFd, audit: &mut Audit, monitors: &mut Monitors) -> Result<()> {
        ensure!(is_own_user(asker)?);
        let mut text = vec![0; LONGEST_QUESTION];
        let len = os::unix::receive(asker, &mut text)?.map_or(0, |it| it.len);
        let answer = self.answer(serde_json::from_slice(&text[..len])?, audit, monitors);
        let file = json::in_memory(&answer.map_err(|it| format!("{it:#}")))?;
        os::unix::send(asker, &[0], &[file.as_fd()])?;
        Ok(())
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
