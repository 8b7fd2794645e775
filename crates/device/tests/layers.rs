//! Imports inside the crate run one way.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// The first name of each path that begins with `crate::`.
fn imports(text: &str) -> Vec<&str> {
    let is_apart = |c: char| !c.is_alphanumeric() && c != '_';
    let names = text.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list[..list.find('}').unwrap()].split(is_apart).collect(),
        None => vec![rest.split(is_apart).next().unwrap()],
    });
    names.filter(|name| !name.is_empty()).collect()
}

#[test]
fn a_module_uses_only_those_that_are_declared_before_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let declared = lib.lines().filter_map(|it| it.trim_start_matches("pub ").strip_prefix("mod "));
    let modules: Vec<_> = declared.map(|name| name.trim_end_matches(';')).collect();
    assert!(modules.len() > 10);
    let exports = |module: &str, name: &str| {
        let lists = lib.split(';').filter(|it| it.contains(&format!("pub use {module}::")));
        lists.flat_map(|list| list.split([' ', ':', '{', '}', ','])).any(|it| it == name)
    };
    for (position, module) in modules.iter().enumerate() {
        for file in sources(&root.join(module)) {
            for name in imports(&fs::read_to_string(&file).unwrap()) {
                let later =
                    modules[position + 1..].iter().find(|it| name == **it || exports(it, name));
                assert_eq!(later, None, "{} imports {name}", file.display());
            }
        }
    }
}
