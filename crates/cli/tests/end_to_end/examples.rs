//! What we print for each classic mistake in `examples/`.

use std::fs;

use crate::rig::{HOST, Host, LINK_UDP, Process, Rig, Setting, Start, repository};

/// Hides the numbers that differ from run to run.
fn without_accidents(text: &str) -> String {
    let mut before = "";
    let words = text.split_inclusive([' ', '\n']).map(|word| {
        let start = word.trim_start_matches('(');
        let is_accident = start.starts_with("0x") || ["qp ", "pid ", "number "].contains(&before);
        before = word.rsplit('(').next().unwrap();
        match start.trim_start_matches(|c: char| c.is_ascii_hexdigit() || c == 'x') {
            rest if is_accident && start.starts_with(char::is_numeric) => format!("N{rest}"),
            _ => word.to_owned(),
        }
    });
    words.collect()
}

/// Each example's exit status under `--strict`, its output, and ours.
fn transcript(setting: Setting) -> String {
    let rig = Rig::new(setting);
    let files = fs::read_dir(repository().join("examples")).unwrap().map(|it| it.unwrap().path());
    let mut sources: Vec<_> = files.filter(|path| path.extension() == Some("c".as_ref())).collect();
    sources.sort();
    let start = |source: &std::path::PathBuf| {
        let name = source.file_stem().unwrap().to_str().unwrap().to_owned();
        rig.compile_file(source, &name, &["-libverbs"]);
        let limit = if name == "stranded-event" { "--timeout 3s" } else { "" };
        let options = format!("{} --strict {limit}", setting.options);
        (rig.run_on(Host::Client, &options, &name).start(), name)
    };
    let running: Vec<_> = sources.iter().map(start).collect();
    let finish = |(process, name): (Process, String)| {
        let ended = process.finish();
        // The two ends of a connection may speak in either order.
        let said = without_accidents(&ended.stderr);
        let mut lines: Vec<_> = said.lines().collect();
        lines.sort();
        format!("{name}: {}\n{}{}\n\n", ended.status, ended.stdout, lines.join("\n"))
    };
    running.into_iter().map(finish).collect()
}

#[test]
fn on_the_local_link() {
    insta::assert_snapshot!(transcript(HOST));
}

#[test]
fn on_the_wire() {
    insta::assert_snapshot!(transcript(LINK_UDP));
}
