//! The `ssh` of a cluster: `softverbs on`, with the command line that launchers and scripts write.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use control::Settings;

use super::on;

const TAKE_A_VALUE: &str = "BbcEeFIiJlmoPpS";
/// They choose how to connect or to log in, which makes no difference here.
const IGNORED: &str = "46AaCgKkMqTtvXxYy";

#[derive(Debug, Default, PartialEq, Eq)]
struct Call {
    host: Option<String>,
    has_no_input: bool,
    words: Vec<OsString>,
}

/// As with the real one, options may also follow the host.
fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Call> {
    let (mut call, mut takes_options) = (Call::default(), true);
    while let Some(word) = words.next() {
        match word.to_str().and_then(|it| it.strip_prefix('-')).filter(|_| takes_options) {
            Some("-") => takes_options = false,
            Some(letters) => {
                let value_at = letters.find(|letter| TAKE_A_VALUE.contains(letter));
                for letter in letters[..value_at.unwrap_or(letters.len())].chars() {
                    match letter {
                        'n' => call.has_no_input = true,
                        _ if IGNORED.contains(letter) => {}
                        _ => bail!("the ssh of a cluster only runs commands, and has no -{letter}"),
                    }
                }
                if value_at.is_some_and(|at| at + 1 == letters.len()) {
                    words.next();
                }
            }
            None if call.host.is_none() => {
                call.host = word.to_string_lossy().rsplit('@').next().map(str::to_owned);
            }
            None => call.words = std::iter::once(word).chain(&mut words).collect(),
        }
    }
    Ok(call)
}

pub fn run(settings: &Settings, arguments: impl Iterator<Item = OsString>) -> Result<ExitCode> {
    let Call { host, has_no_input, words } = parse(arguments)?;
    let host = host.context("usage: ssh NODE [CMD]...")?;
    let is_local = ["localhost", "127.0.0.1", "::1"].contains(&&*host);
    let host = settings.node.filter(|_| is_local).map_or(host, |node| node.to_string());
    if has_no_input {
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    }
    let mut command = vec![std::env::var_os("SHELL").unwrap_or("/bin/sh".into())];
    if !words.is_empty() {
        command.extend(["-c".into(), words.join(OsStr::new(" "))]);
    }
    on::run(settings, &host, command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_end_where_the_command_begins() {
        for line in
            ["-xn -o A=b -p22 me@node2 ls -l", "node2 -n -qi key -- ls -l", "-n -- node2 ls -l"]
        {
            let call = parse(line.split(' ').map(OsString::from)).unwrap();
            let words = vec!["ls".into(), "-l".into()];
            assert_eq!(call, Call { host: Some("node2".into()), has_no_input: true, words });
        }
        assert!(parse(["-L", "1:a:2", "node2"].into_iter().map(OsString::from)).is_err());
    }
}
