//! The places where a service can be made to crash, and the hooks that reach them.

use std::fmt;
use std::sync::Mutex;

use anyhow::{Result, anyhow, bail};
use clap::ValueEnum;
use rustix::process::{Signal, getpid, kill_process};
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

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
    EventsAdded,
    EventsCommitted,
    TimerCancelled,
    RelayAcknowledged,
    MessageClaimed,
    ShipmentWritten,
    ShipmentCommitted,
}

#[derive(Clone, Copy)]
pub(crate) enum Crash {
    Kill,
    /// Stop until the driver says to go on, and then perhaps die at another step.
    Freeze(Option<Step>),
}

/// What the next transaction to reach a step brings on the whole process.
pub(crate) static ARMED: Mutex<Option<(Step, Crash)>> = Mutex::new(None);

/// Takes the driver's command to crash at a step.
pub(crate) fn arm(command: &[&str]) -> Result<()> {
    let (step, crash) = match command {
        ["kill", step] => (step, Crash::Kill),
        ["freeze", step] => (step, Crash::Freeze(None)),
        ["freeze", step, then] => (step, Crash::Freeze(Some(parse(then)?))),
        ["disarm"] => {
            *ARMED.lock().unwrap() = None;
            return Ok(());
        }
        _ => bail!("unknown command {command:?}"),
    };
    *ARMED.lock().unwrap() = Some((parse(step)?, crash));
    Ok(())
}

pub(crate) fn parse<T: ValueEnum>(word: &str) -> Result<T> {
    T::from_str(word, false).map_err(|error| anyhow!(error))
}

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

/// Follows the library through its log events.
pub(crate) struct LogEvents;

impl Subscriber for LogEvents {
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
            "messages were not found on their broker, and are sent again" => {
                println!("lost {}", fields[1]);
            }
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
