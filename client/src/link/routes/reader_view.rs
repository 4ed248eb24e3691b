//! A consumer's view of a route: the name servers' answer, and the brokers that have left it.
//!
//! A name server that restarts forgets every broker for up to 30 s, although all go on serving. And
//! a member must still commit and unlock at a broker that has left for good.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::route::Route;
use super::sender_view::{Denial, LASTING, Sources, copy_broker};
use super::watch::Answer;
use crate::error::ErrorKind;

#[derive(Default)]
pub(super) struct ReaderView {
    last: Option<Arc<Route>>,
    absent_since: BTreeMap<String, Instant>,
    denial: Denial,
}

impl ReaderView {
    /// The view that follows from the name servers' latest answer.
    pub(super) fn update(&mut self, topic: &str, answer: &Answer, sources: Sources<'_>) -> Answer {
        match answer {
            Ok(plain) => {
                self.denial = Denial::default();
                let route = self.with_absent_brokers(topic, plain, sources)?;
                self.last = Some(route.clone());
                Ok(route)
            }
            Err(error) if error.kind() == ErrorKind::TopicNotFound => {
                self.last.take_if(|last| self.denial.is_believed(last, sources.membership));
                self.last.clone().ok_or_else(|| error.clone())
            }
            Err(error) => Err(error.clone()),
        }
    }

    fn with_absent_brokers(
        &mut self,
        topic: &str,
        plain: &Arc<Route>,
        sources: Sources<'_>,
    ) -> Answer {
        let earlier = std::mem::take(&mut self.absent_since);
        let Some(last) = &self.last else { return Ok(plain.clone()) };
        let mut data = plain.data().clone();
        for name in last.data().brokers.iter().map(|broker| &broker.broker_name) {
            let since = earlier.get(name).copied().unwrap_or_else(Instant::now);
            if plain.data().broker(name).is_none() && since.elapsed() < LASTING {
                copy_broker(name, last.data(), &mut data);
                self.absent_since.insert(name.clone(), since);
            }
        }
        if self.absent_since.is_empty() {
            return Ok(plain.clone());
        }
        let mut route = Route::new(sources.settings, topic, plain.name_server.clone(), data)?;
        route.absent = self.absent_since.keys().cloned().collect();
        Ok(route.into())
    }
}
