//! `softverbs expect`: how a test tells its run of the findings that it is about to cause.

use anyhow::{Result, ensure};
use clap::Args;
use control::Settings;

use crate::list::List;
use crate::run::Ignored;
use crate::run::questions::{self, Question};

#[derive(Args)]
pub struct Request {
    /// A kind (leak, misuse, excess-ack) or a rule (cq-size), perhaps only for a type (leak:cq)
    #[arg(required = true, value_name = "KIND[:TYPE]")]
    findings: Vec<List<Ignored>>,
}

impl Request {
    pub fn perform(self, settings: &Settings) -> Result<()> {
        ensure!(
            settings.run.is_some() || settings.audited,
            "this is only for inside `softverbs run`"
        );
        let names: Vec<_> = self.findings.into_iter().flatten().map(|it| it.to_string()).collect();
        let question = Question::Expect(names.join(","));
        for run in settings.runs() {
            if questions::ask(run, &question)?.is_some() {
                return Ok(());
            }
        }
        // A run that collects no findings has none to accept.
        ensure!(
            !settings.audited,
            "the run has ended, is another user's or is outside this node; give it --expect instead"
        );
        Ok(())
    }
}
