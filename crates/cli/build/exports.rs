//! Reads the tables in `crates/abi/exports` and decides which symbols need stubs.

use std::collections::BTreeSet;
use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, bail};

/// The numbers of the private interface: all that have existed, and room for releases to come.
const PRIVATE_VERSIONS: RangeInclusive<u32> = 15..=99;

/// How a stub reports that it is one.
#[derive(Clone, Copy)]
pub enum Stub {
    Null,
    Errno,
    MinusErrno,
    MinusOne,
    Void,
    Byte,
}

#[derive(Clone, PartialEq)]
pub enum Version {
    Default(String),
    Superseded(String),
    Private,
}

pub struct Symbol {
    pub name: String,
    pub version: Version,
    /// `None` if the `abi` crate defines the symbol.
    pub stub: Option<Stub>,
}

pub struct Exports {
    pub symbols: Vec<Symbol>,
}

impl Exports {
    pub fn load(tables: &Path, defined: &BTreeSet<String>) -> Result<Self> {
        let mut symbols = Vec::new();
        for table in ["libibverbs.txt", "librdmacm.txt"] {
            let text = fs::read_to_string(tables.join(table))?;
            symbols.extend(parse(&text, defined).context(table)?);
        }
        // Providers call these from their constructors. Having no kernel devices, we ignore them.
        symbols.extend(PRIVATE_VERSIONS.map(|number| Symbol {
            name: format!("verbs_register_driver_{number}"),
            version: Version::Private,
            stub: Some(Stub::Void),
        }));

        let is_entry_point = |name: &&String| name.starts_with("ibv_") || name.starts_with("rdma_");
        let is_unlisted = |name: &&String| symbols.iter().all(|symbol| symbol.name != **name);
        if let Some(name) = defined.iter().filter(is_entry_point).find(is_unlisted) {
            bail!("the abi crate defines {name}, which no table in {} lists", tables.display());
        }
        Ok(Self { symbols })
    }

    /// Every version node, oldest first within each library.
    pub fn nodes(&self) -> Vec<String> {
        let public = self.symbols.iter().filter_map(|symbol| match &symbol.version {
            Version::Default(node) => Some(node.clone()),
            Version::Superseded(_) | Version::Private => None,
        });
        let private = PRIVATE_VERSIONS.map(|number| format!("IBVERBS_PRIVATE_{number}"));
        let mut nodes: Vec<_> = public.chain(private).collect();
        nodes.dedup();
        nodes
    }

    /// The calls of the public API that are not built.
    pub fn public_stubs(&self) -> impl Iterator<Item = &str> {
        self.symbols
            .iter()
            .filter(|symbol| symbol.stub.is_some() && matches!(symbol.version, Version::Default(_)))
            .map(|symbol| symbol.name.as_str())
    }
}

fn parse(table: &str, defined: &BTreeSet<String>) -> Result<Vec<Symbol>> {
    let mut symbols = Vec::new();
    let mut section = None;
    for line in table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let words: Vec<_> = line.trim_matches(['[', ']']).split_whitespace().collect();
        match (line.starts_with('['), words.as_slice()) {
            (true, ["private"]) => section = Some(Version::Private),
            (true, &[node]) => section = Some(Version::Default(node.to_owned())),
            (true, &[node, "superseded"]) => section = Some(Version::Superseded(node.to_owned())),
            (false, &[name, stub]) => {
                let version = section.clone().context("a symbol comes before any section")?;
                let built = defined.contains(name) && !matches!(version, Version::Superseded(_));
                let stub = (!built).then_some(parse_stub(stub)?);
                symbols.push(Symbol { name: name.to_owned(), version, stub });
            }
            _ => bail!("`{line}` is neither a section nor a symbol with its stub"),
        }
    }
    Ok(symbols)
}

fn parse_stub(word: &str) -> Result<Stub> {
    Ok(match word {
        "null" => Stub::Null,
        "errno" => Stub::Errno,
        "minus-errno" => Stub::MinusErrno,
        "minus-one" => Stub::MinusOne,
        "void" => Stub::Void,
        "byte" => Stub::Byte,
        _ => bail!("`{word}` is not a kind of stub"),
    })
}
