//! Judging the programs that exit with 0 whatever happens.

use super::Finished;

impl Finished {
    /// `cmtime` reports a failed connection only on the way, and then prints its table.
    #[track_caller]
    pub fn made_every_connection(self) -> Self {
        let output = format!("{}{}", self.stdout, self.stderr);
        assert!(!output.contains("event: ") && !output.contains("failure"), "a connection failed");
        self.success().prints("us / conn")
    }

    /// Checks that `qperf` has a result above zero for each of `tests`.
    #[track_caller]
    pub fn measured(self, tests: &str) -> Self {
        for test in tests.split_whitespace() {
            let section = self.stdout.split_once(&format!("{test}:\n")).map(|(_, rest)| rest);
            let figure = section.and_then(|text| text.split_whitespace().nth(2)?.parse().ok());
            assert!(figure > Some(0.0), "{test} has no result");
        }
        self.success()
    }
}
