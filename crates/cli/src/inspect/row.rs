//! Lines of keys and values, as iproute2's `rdma` prints them in text and in JSON.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::Result;
use control::{Name, Node};
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::Format;
use crate::json;

/// Every device has one.
const PORT: u32 = 1;

/// The two forms differ in places, so both are kept.
#[derive(Default)]
pub struct Row {
    words: Vec<String>,
    fields: Vec<(String, Value)>,
}

impl Row {
    pub fn of_device(index: usize, name: &Name) -> Self {
        Self::default().text(format_args!("dev {name}")).device(index, name)
    }

    pub fn of_port(index: usize, name: &Name) -> Self {
        Self::default()
            .text(format_args!("link {name}/{PORT}"))
            .device(index, name)
            .json("port", PORT)
    }

    pub fn device(self, index: usize, name: &Name) -> Self {
        self.json("ifindex", index).json("ifname", name.raw())
    }

    /// In a cluster, the node comes first.
    pub fn on(mut self, node: Option<Node>) -> Self {
        let Some(node) = node else { return self };
        self.words.insert(0, format!("node {node}"));
        self.json("node", node.to_string())
    }

    pub fn text(mut self, words: impl Display) -> Self {
        self.words.push(words.to_string());
        self
    }

    pub fn json(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.fields.push((key.to_owned(), value.into()));
        self
    }

    /// In both forms, unless the value is null.
    pub fn with(self, key: &str, value: impl Into<Value>) -> Self {
        let value = value.into();
        let shown = match &value {
            Value::Null => return self,
            Value::String(text) => Name::from(&**text).to_string(),
            other => other.to_string(),
        };
        self.text(format_args!("{key} {shown}")).json(key, value)
    }
}

impl Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.words.join(" "))
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.fields.iter().map(|(key, value)| (key, value)))
    }
}

impl Format {
    pub(super) fn print(&self, rows: &[Row]) -> Result<()> {
        let text = match self.json {
            true => json::line(&rows)?,
            false => rows.iter().map(|row| format!("{row}\n")).collect(),
        };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}
