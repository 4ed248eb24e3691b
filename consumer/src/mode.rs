//! The two ways to read. What each method means is documented at [`Consumer`](crate::Consumer).

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::pop::Pop;
use crate::position::Position;
use crate::pull::Pull;
use crate::status::QueueStatus;

#[derive(Clone)]
pub(crate) enum Mode {
    Pull(Pull),
    Pop(Pop),
}

impl Mode {
    /// Joins the group, and returns the member's work, which ends after the deadline of a close.
    pub(crate) async fn join(
        &self,
        deadlines: mpsc::UnboundedReceiver<Instant>,
    ) -> Result<BoxFuture<'static, Result<(), Error>>, Error> {
        Ok(match self {
            Self::Pull(pull) => pull.join(deadlines).await?.boxed(),
            Self::Pop(pop) => pop.join(deadlines).await?.boxed(),
        })
    }

    pub(crate) async fn commit(&self) -> Result<(), Error> {
        match self {
            Self::Pull(pull) => pull.commit().await,
            Self::Pop(pop) => pop.commit().await,
        }
    }

    pub(crate) async fn seek(&self, queue: &TopicQueue, to: Position) -> Result<i64, Error> {
        match self {
            Self::Pull(pull) => pull.seek(queue, to).await,
            Self::Pop(_) => {
                let text = "a member that pops has no queue of its own to seek in; reset the group";
                Err(Error::new(ErrorKind::Unsupported, text))
            }
        }
    }

    pub(crate) async fn status(&self) -> Vec<QueueStatus> {
        match self {
            Self::Pull(pull) => pull.status().await,
            Self::Pop(pop) => pop.status().await,
        }
    }

    /// Acts on a change of the dispatcher's pauses.
    pub(crate) fn follow_pauses(&self) {
        match self {
            Self::Pull(pull) => pull.follow_pauses(),
            Self::Pop(pop) => pop.follow_pauses(),
        }
    }

    /// From now on, only what a close must finish is delivered.
    pub(crate) fn drain(&self) {
        match self {
            Self::Pull(pull) => pull.drain(),
            Self::Pop(pop) => pop.drain(),
        }
    }

    /// Ends all delivery.
    pub(crate) fn end(&self) {
        match self {
            Self::Pull(pull) => pull.end(),
            Self::Pop(pop) => pop.end(),
        }
    }
}
