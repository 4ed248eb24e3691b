//! What a producer's handles share with its task.

use rktmq_client::Client;
use tracing::Span;

use crate::failure::Unreported;
use crate::intake::{Intake, Limits};
use crate::interceptor::Sent;
use crate::meters::Meters;
use crate::settings::Settings;
use crate::spans;

pub(crate) struct Shared {
    pub(crate) client: Client,
    /// The group as the user knows it, and with the namespace.
    pub(crate) group: String,
    pub(crate) wire_group: String,
    pub(crate) settings: Settings,
    pub(crate) limits: Limits,
    pub(crate) intake: Intake,
    pub(crate) unreported: Unreported,
    pub(crate) meters: Meters,
}

impl Shared {
    /// Whether [`report`](Self::report) has anyone to tell.
    pub(crate) fn is_observed(&self, span: Option<&Span>) -> bool {
        cfg!(feature = "metrics") || span.is_some() || !self.settings.interceptors.is_empty()
    }

    /// Tells the span, the meters and the interceptors of a message's result.
    pub(crate) fn report(&self, span: Option<&Span>, sent: &Sent<'_>) {
        if let Some(span) = span {
            spans::record(span, sent);
        }
        self.meters.result(sent);
        self.settings.interceptors.tell(|hook| hook.after_send(sent));
    }
}
