//! Groups that pop.

mod leases;
mod operators;
mod sharing;

use rktmq_consumer::ConsumerBuilder;
use rktmq_testkit::{RequestCode, Version};

use crate::rig::*;

async fn rig(brokers: usize, queues: u32) -> Rig {
    Rig::start(masters(brokers, queues).version(Version::V5_5_0)).await
}

async fn popper(rig: &Rig, id: &str) -> Member {
    rig.member_with(id, ConsumerBuilder::pop).await
}

/// How many requests of this kind the first broker has had.
fn requests(rig: &Rig, code: RequestCode) -> usize {
    rig.cluster.broker(0).requests_of(code).len()
}
