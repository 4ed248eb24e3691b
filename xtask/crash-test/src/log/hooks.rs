//! The interceptor through which a service reaches the steps around a decision.

use std::collections::BTreeMap;
use std::sync::Mutex;

use clap::ValueEnum;
use rktmq_transaction::{Error, Interceptor, Refusal, TransactionEnd, TransactionState};

use crate::step::{Step, reach};

/// How an order ends, unless a crash comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
pub(crate) enum Plan {
    Commit,
    /// The database commits, and the broker does not hear of it.
    LoseCommit,
    Rollback,
    /// Both transactions are dropped.
    Abandon,
}

/// The plans of the orders that are running, by message id. Checks and recovery have none.
pub(crate) static PLANS: Mutex<BTreeMap<String, Plan>> = Mutex::new(BTreeMap::new());

pub(crate) struct Hooks;

fn plan(end: &TransactionEnd<'_>) -> Option<Plan> {
    PLANS.lock().unwrap().get(end.id).copied().filter(|_| !end.from_check)
}

fn reach_commit(end: &TransactionEnd<'_>, in_order: Step, in_check: Step) {
    match end.state {
        TransactionState::Commit if end.from_check => reach(in_check, end.id),
        TransactionState::Commit if plan(end).is_some() => reach(in_order, end.id),
        _ => {}
    }
}

impl Interceptor for Hooks {
    fn before_end(&self, end: &TransactionEnd<'_>, _: &mut String) -> Result<(), Refusal> {
        reach_commit(end, Step::SqlCommitted, Step::CheckFoundRow);
        match plan(end) {
            Some(Plan::LoseCommit) => Err("the commit is lost on its way".into()),
            _ => Ok(()),
        }
    }

    fn after_end(&self, end: &TransactionEnd<'_>, result: Result<(), &Error>) {
        if result.is_ok() {
            reach_commit(end, Step::BrokerTold, Step::CheckAnswered);
        }
        if !end.from_check {
            PLANS.lock().unwrap().remove(end.id);
        }
    }
}
