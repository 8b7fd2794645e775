//! A QP's state behind its lock, and the table in which arrivals find it.

mod explain;
mod inner;
mod monitored;
mod record;
mod table;

pub(crate) use inner::QpInner;
pub(crate) use record::QpRecord;
pub(crate) use table::{Cell, Dispatcher, QpTable};
