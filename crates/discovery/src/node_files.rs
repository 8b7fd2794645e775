//! Where a node's agent keeps the real files of its devices, and how to have it update them.

use std::fs::File;
use std::path::{Path, PathBuf};

use control::{Node, Settings};

/// An empty file in the root, whose opening waits until the agent has brought all the others up to date.
pub const REFRESH: &str = "refresh";

/// The folder that stands for `/`.
pub fn root(cluster: &Path, node: Node) -> PathBuf {
    cluster.join(format!("devices-{node}"))
}

/// Outside a cluster it does nothing.
pub fn refresh(settings: &Settings) {
    if let Some((cluster, node)) = settings.cluster.as_ref().zip(settings.node) {
        // A node that has run no command has no files yet.
        let _ = File::open(root(cluster, node).join(REFRESH));
    }
}
