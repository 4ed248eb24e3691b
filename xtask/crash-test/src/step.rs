//! The places where a service can be made to crash, and the hooks that reach them.

use std::fmt;
use std::sync::Mutex;

use clap::ValueEnum;
use rktmq_transaction::{Error, Interceptor, Refusal, TransactionEnd, TransactionState};
use rustix::process::{Signal, getpid, kill_process};
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::service::{PLANS, Plan};

/// What has just happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
pub(crate) enum Step {
    HalfStored,
    OrderWritten,
    RowWritten,
    SqlCommitted,
    BrokerTold,
    CheckFenced,
    CheckFoundRow,
    CheckAnswered,
    RecoveryClaimed,
    RecoveryStoredHalf,
}

#[derive(Clone, Copy)]
pub(crate) enum Crash {
    Kill,
    /// Stop until the driver says to go on, and then perhaps die at another step.
    Freeze(Option<Step>),
}

/// What the next transaction to reach a step brings on the whole process.
pub(crate) static ARMED: Mutex<Option<(Step, Crash)>> = Mutex::new(None);

pub(crate) fn reach(step: Step, id: &str) {
    let mut armed = ARMED.lock().unwrap();
    let Some((_, crash)) = armed.take_if(|(at, _)| *at == step) else { return };
    let (event, signal, next) = match crash {
        Crash::Kill => ("dying", Signal::KILL, None),
        Crash::Freeze(then_die_at) => ("freezing", Signal::STOP, then_die_at),
    };
    *armed = next.map(|step| (step, Crash::Kill));
    println!("{event} {id}");
    kill_process(getpid(), signal).expect("a process may signal itself");
}

/// Follows the library through its interceptor and its log events.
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

impl Subscriber for Hooks {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.target().starts_with("rktmq_transaction")
    }

    fn event(&self, event: &Event<'_>) {
        let mut fields = Vec::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| fields.push(format!("{value:?}")));
        match &*fields[0] {
            "wrote the row" => reach(Step::RowWritten, ""),
            "fenced the transaction" => {
                println!("fence {}", fields[1].trim_matches('"'));
                reach(Step::CheckFenced, "");
            }
            "claimed the row" => reach(Step::RecoveryClaimed, ""),
            "stored a new half message" => reach(Step::RecoveryStoredHalf, ""),
            "sent a committed message again" => println!("recovery"),
            _ if *event.metadata().level() <= Level::WARN => println!("warning {fields:?}"),
            _ => {}
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
