//! Generates the C stubs and the version scripts.

use crate::exports::{Exports, Stub, Symbol, Version};

/// Private symbols have no version, which rules out `local: *`, so what to hide goes by name.
const HIDDEN: &str = "_R*; _ZN*; rust_*; __rust*; softverbs_*;";

pub fn stubs(exports: &Exports) -> String {
    let definitions = exports.symbols.iter().filter_map(|symbol| {
        let Symbol { name, version, stub } = symbol;
        Some(match version {
            Version::Superseded(node) => {
                let inner = format!("softverbs_superseded_{name}");
                let definition = define(&inner, (*stub)?);
                format!("{definition}__asm__(\".symver {inner}, {name}@{node}\");\n")
            }
            Version::Default(_) | Version::Private => define(name, (*stub)?),
        })
    });
    format!("#include <errno.h>\n{}", definitions.collect::<String>())
}

/// A `long` comes back in the register that an `int` or a pointer does, and callers clean up
/// their own arguments, so one signature serves every function.
fn define(name: &str, stub: Stub) -> String {
    let result = match stub {
        Stub::Byte => return format!("char {name} = 0;\n"),
        Stub::Void => return format!("void {name}(void) {{}}\n"),
        Stub::Null => "0",
        Stub::Errno => "EOPNOTSUPP",
        Stub::MinusErrno => "-EOPNOTSUPP",
        Stub::MinusOne => "-1",
    };
    format!("long {name}(void) {{ errno = EOPNOTSUPP; return {result}; }}\n")
}

/// The core's script: both libraries' nodes, with their symbols.
pub fn core_versions(exports: &Exports) -> String {
    let mut script = String::new();
    for (position, node) in exports.nodes().into_iter().enumerate() {
        let version = Version::Default(node.clone());
        let members = exports.symbols.iter().filter(|symbol| symbol.version == version);
        let mut body: String = members.map(|symbol| format!("{}; ", symbol.name)).collect();
        if position == 0 {
            body = format!("global: {body} local: {HIDDEN}");
        }
        script += &format!("{node} {{ {body} }};\n");
    }
    script
}

/// An alias's script: one library's nodes, empty. The loader only checks that they exist.
pub fn alias_versions(exports: &Exports, family: &str) -> String {
    let nodes = exports.nodes().into_iter().filter(|node| node.starts_with(family));
    nodes.map(|node| format!("{node} {{ }};\n")).collect()
}
