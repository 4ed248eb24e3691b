//! A quick check that sending can work.

use futures_util::future::select_ok;
use rktmq_protocol::header::GetMaxOffset;
use rktmq_protocol::{Frame, Queue, ResponseCode};
use rktmq_remoting::Address;

use crate::error::Error;
use crate::link::Link;

/// The work behind [`Client::check_health`](crate::Client::check_health).
pub(crate) async fn check(link: &Link, topic: &str) -> Result<(), Error> {
    link.check_open()?;
    let topic = link.namespace().topic(topic)?;
    // The route that a producer would use, which outlives the name servers.
    let watch = link.watch_send_route(&topic);
    let route = watch.get().await?;
    route.check_writable()?;
    let brokers = route.write_queues().chunk_by(|a, b| a.broker == b.broker);
    let pings = brokers.filter_map(|queues| {
        Some(Box::pin(ping(link, &topic, &queues[0], route.master(&queues[0].broker)?)))
    });
    select_ok(pings).await.map(drop).map_err(|error| {
        watch.suspect();
        error.context(format_args!("no broker of topic {topic} takes requests"))
    })
}

/// The proxy passes this request on, where it would answer a heartbeat itself.
async fn ping(link: &Link, topic: &str, queue: &Queue, master: &Address) -> Result<(), Error> {
    let broker_name = Some(queue.broker.to_string());
    let request = GetMaxOffset { topic: topic.into(), queue_id: queue.id, broker_name };
    let response = link.request(master, Frame::request(&request), link.deadline()).await?;
    // An account that may only send has passed the check of its signature by then.
    if response.response_code() == ResponseCode::SUCCESS
        || response.remark.contains("no permission")
    {
        return Ok(());
    }
    Err(Error::from_response(master, &response))
}
