//! Reading by offsets.

pub(crate) mod backlog;
pub(crate) mod fetch;
pub(crate) mod group;
pub(crate) mod offset_store;
pub(crate) mod progress;
