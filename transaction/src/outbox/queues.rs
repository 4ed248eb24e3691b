//! The list of queues from which an order key picks its own.
//!
//! A running producer keeps an absent broker's queues in that list, so that no key moves. A process
//! that starts during the absence has never seen them. The table has, so it is asked.

use std::collections::HashMap;
use std::sync::Arc;

use rktmq_producer::{Client, Error, ErrorKind, Route};

use super::rows::Rows;
use crate::sql::Dialect;

/// By topic, the last route that was found to be whole.
#[derive(Default)]
pub(super) struct WholeRoutes(HashMap<String, Arc<Route>>);

impl WholeRoutes {
    /// The topic's route, unless it lacks a broker whose ordered messages are still unverified.
    /// The outer error is the database's.
    pub(super) async fn get<DB: Dialect>(
        &mut self,
        topic: &str,
        client: &Client,
        rows: &Rows<DB>,
    ) -> sqlx::Result<Result<Arc<Route>, Error>> {
        let route = client.route(topic).await;
        let route = match route.and_then(|route| route.check_writable().map(|()| route)) {
            Ok(route) => route,
            Err(error) => return Ok(Err(error)),
        };
        if self.0.get(topic).is_some_and(|whole| whole.write_queues() == route.write_queues()) {
            return Ok(Ok(route));
        }
        let names = route.data().brokers.iter().map(|broker| broker.broker_name.as_str());
        let present: Vec<&str> = names.filter(|name| route.master(name).is_some()).collect();
        if let Some(broker) = rows.absent_holder(topic, &present).await? {
            // So that its return is noticed within a second.
            let link = client.link();
            link.watch_send_route(&link.namespace().wrap(topic)).suspect();
            let text = format!(
                "{broker} holds earlier messages of topic {topic} and has no master, so order keys \
                 wait for it"
            );
            return Ok(Err(Error::new(ErrorKind::NoMaster, text)));
        }
        self.0.insert(topic.into(), route.clone());
        Ok(Ok(route))
    }
}
