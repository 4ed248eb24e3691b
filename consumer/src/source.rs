//! Where the dispatcher gets a message, and who hears how it was settled.

use std::sync::Arc;

use futures_util::future::Either;
use tokio::sync::oneshot;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::batch::Batch;
use crate::outcome::{Outcome, Reason};
use crate::pop::{self, Stock};
use crate::pull::{self, Feed};

/// Something that may have a message to deliver.
#[derive(Clone)]
pub(crate) enum Source {
    Pulled(Arc<Feed>),
    Popped(Arc<Stock>),
}

/// A message on its way to the application.
pub(crate) struct Taken<Ticket> {
    pub(crate) batch: Arc<Batch>,
    pub(crate) index: usize,
    pub(crate) attempt: u32,
    pub(crate) ticket: Ticket,
}

pub(crate) enum Origin {
    Pulled(Arc<Feed>, pull::Ticket),
    Popped(Arc<Stock>, pop::Ticket),
    Operator(oneshot::Sender<Outcome>),
}

impl<Ticket> Taken<Ticket> {
    fn with(self, origin: impl FnOnce(Ticket) -> Origin) -> Taken<Origin> {
        let Self { batch, index, attempt, ticket } = self;
        Taken { batch, index, attempt, ticket: origin(ticket) }
    }
}

impl Source {
    pub(crate) fn topic(&self) -> &str {
        match self {
            Self::Pulled(feed) => &feed.queue.topic,
            Self::Popped(stock) => &stock.topic,
        }
    }

    /// Uses its turn. Returns its next message, and whether it needs another turn.
    #[inline]
    pub(crate) fn take(&self) -> (Option<Taken<Origin>>, bool) {
        match self {
            Self::Pulled(feed) => {
                let (taken, needs_turn) = feed.take();
                (taken.map(|it| it.with(|ticket| Origin::Pulled(feed.clone(), ticket))), needs_turn)
            }
            Self::Popped(stock) => {
                let (taken, needs_turn) = stock.take();
                (
                    taken.map(|it| it.with(|ticket| Origin::Popped(stock.clone(), ticket))),
                    needs_turn,
                )
            }
        }
    }
}

impl Origin {
    /// The topic that it counts for among the places of `run`.
    pub(crate) fn topic(&self) -> &str {
        match self {
            Self::Pulled(feed, _) => &feed.queue.topic,
            Self::Popped(stock, _) => &stock.topic,
            Self::Operator(_) => "",
        }
    }

    /// Returns the source if it now needs a turn.
    #[inline]
    pub(crate) fn settle(self, outcome: Outcome, reason: Reason) -> Option<Source> {
        match self {
            Self::Pulled(feed, ticket) => {
                feed.settle(ticket, outcome, reason).then_some(Source::Pulled(feed))
            }
            Self::Popped(stock, ticket) => {
                stock.settle(ticket, outcome, reason).then_some(Source::Popped(stock))
            }
            Self::Operator(report) => {
                let _ = report.send(outcome);
                None
            }
        }
    }

    /// For a handler: what its source waits for before it lets go, and what cancels the handler.
    pub(crate) fn enlist(&self) -> Option<(TaskTrackerToken, impl Future<Output = ()>)> {
        match self {
            Self::Pulled(feed, ticket) => {
                Some((feed.handlers.token(), Either::Left(feed.recalled(*ticket))))
            }
            Self::Popped(stock, ticket) => {
                Some((stock.handlers.token(), Either::Right(stock.recalled(*ticket))))
            }
            Self::Operator(_) => None,
        }
    }
}
