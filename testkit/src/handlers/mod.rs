//! What the servers do with each family of requests, and the chores that they do on a timer. It
//! uses only `state`.

mod ack;
mod acl;
mod agenda;
mod broker;
mod consume;
mod dispatch;
mod filter;
mod name_server;
mod operator;
mod pop;
mod proxy;
mod pull;
mod retry;
mod send;
mod sql92;
mod step;
mod transaction;

pub(crate) use operator::members_answer;
pub(crate) use send::{HALF_TOPIC, LEVEL_TOPIC, TIMER_TOPIC, is_send, unpark};
pub(crate) use transaction::DISCARD_TOPIC;
