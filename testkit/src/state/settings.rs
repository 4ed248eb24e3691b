//! The shape of a cluster, and the settings that its servers share.

use std::collections::BTreeMap;
use std::time::Duration;

use rktmq_protocol::Version;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) name_servers: usize,
    pub(crate) brokers: usize,
    pub(crate) slaves: bool,
    pub(crate) proxy: bool,
    pub(crate) version: Version,
    pub(crate) in_memory: bool,
    pub(crate) port: u16,
    pub(crate) auto_create: bool,
    pub(crate) auto_create_groups: bool,
    pub(crate) sql_filters: bool,
    pub(crate) recall: bool,
    pub(crate) topics: Vec<(String, u32)>,
    pub(crate) accounts: BTreeMap<String, String>,
    pub(crate) idle_timeout: Duration,
    pub(crate) max_checks: u32,
    pub(crate) check_interval: Option<Duration>,
    pub(crate) retention: Option<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name_servers: 1,
            brokers: 2,
            slaves: false,
            proxy: false,
            version: Version::V5_3_3,
            in_memory: false,
            port: 0,
            auto_create: true,
            auto_create_groups: true,
            sql_filters: true,
            recall: false,
            topics: Vec::new(),
            accounts: BTreeMap::new(),
            idle_timeout: Duration::from_secs(120),
            max_checks: 15,
            check_interval: None,
            retention: None,
        }
    }
}
