//! Identity, settings, and what is left after a close or a drop.

use std::collections::BTreeSet;

use crate::*;

async fn tasks() -> usize {
    settle().await;
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}

#[tokio::test(start_paused = true)]
async fn close_unregisters_and_ends_every_task_for_every_clone() {
    let cluster = kit().start().await.unwrap();
    let (before, client) = (tasks().await, builder(&cluster).connect().await.unwrap());
    let (clone, registration) = (client.clone(), join_producer(&client, "g").unwrap());
    registration.announce(client.route(TOPIC).await.unwrap().masters()).await.unwrap();
    let waiter = client.link().replies().expect("id");
    client.close().await;
    assert_eq!(tasks().await, before);
    for broker in cluster.brokers() {
        let last = broker.requests().pop().unwrap();
        assert_eq!(last.request_code(), RequestCode::UNREGISTER_CLIENT);
        assert!(last.fields.iter().eq([("clientID", client.id()), ("producerGroup", "g")]));
    }
    for error in [
        clone.fetch_route(TOPIC).await.unwrap_err(),
        registration.confirm(&cluster.broker(0).address()).await.unwrap_err(),
        join_producer(&clone, "h").unwrap_err(),
        waiter.wait().await.unwrap_err(),
    ] {
        assert_error(&error, ErrorKind::Closed, &["closed"]);
    }
    clone.close().await;
    drop(registration);
    assert_eq!(tasks().await, before);
}

#[tokio::test(start_paused = true)]
async fn close_waits_for_hung_brokers_once() {
    let (cluster, client) = start(kit()).await;
    let _groups = ["g", "h"].map(|group| join_producer(&client, group));
    client.route(TOPIC).await.unwrap();
    settle().await;
    cluster.brokers().iter().for_each(|broker| broker.freeze());
    let start = Instant::now();
    client.close().await;
    assert_eq!(start.elapsed(), secs(3));
}

#[tokio::test(start_paused = true)]
async fn the_last_handle_takes_every_task_with_it_even_during_a_lookup() {
    let cluster = kit().start().await.unwrap();
    let (before, client) = (tasks().await, builder(&cluster).connect().await.unwrap());
    let producer = new_producer(&client, "g").await;
    drop(client);
    producer.send(message()).await.unwrap();
    cluster.name_servers()[0].script(|_| Some(Fault::hang()));
    sleep(secs(31)).await;
    drop(producer);
    assert_eq!(tasks().await, before);

    builder(&cluster).connect().await.unwrap_err();
    assert_eq!(tasks().await, before);
}

#[tokio::test(start_paused = true)]
async fn clients_in_one_process_have_their_own_ids_replies_and_message_ids() {
    let (cluster, mut ids) = (kit().start().await.unwrap(), BTreeSet::new());
    let mut producers = Vec::new();
    for _ in 0..2 {
        let client = builder(&cluster).label("shop").connect().await.unwrap();
        assert!(client.id().starts_with("shop@") && ids.insert(client.id().to_owned()));
        producers.push(new_producer(&client, "g").await);
    }
    let [a, b] = &producers[..] else { unreachable!() };
    tokio::join!(request_and_reply(&cluster, a, b), request_and_reply(&cluster, b, a));
    let one = message();
    for producer in [a, a, b, b] {
        assert!(ids.insert(producer.send(one.clone()).await.unwrap().id().to_string()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_producer_still_gets_replies_after_another_on_its_client_has_closed() {
    let (cluster, client) = start(kit()).await;
    let (leaves, stays) = (new_producer(&client, "g").await, new_producer(&client, "h").await);
    request_and_reply(&cluster, &stays, &leaves).await;
    leaves.close().await.unwrap();
    request_and_reply(&cluster, &stays, &stays).await;
    assert_eq!(cluster.broker(0).producer_groups(), ["h", "rktmq-replies-1"]);
}

#[tokio::test(start_paused = true)]
async fn two_clusters_with_the_same_names_share_nothing() {
    let (one, two) = (start(kit()).await, start(kit()).await);
    let (first, second) = (new_producer(&one.1, "g").await, new_producer(&two.1, "g").await);
    first.send(message()).await.unwrap();
    one.1.close().await;
    for _ in 0..2 {
        second.send(message()).await.unwrap();
    }
    assert_eq!([one.0.messages(TOPIC).len(), two.0.messages(TOPIC).len()], [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_bad_setting_is_named() {
    let cluster = kit().start().await.unwrap();
    let new = || builder(&cluster);
    for (settings, field) in [
        (new().connect_timeout(Duration::ZERO), "connect timeout"),
        (new().request_timeout(Duration::MAX), "request timeout"),
        (new().route_interval(Duration::ZERO), "route interval"),
        (new().heartbeat_interval(secs(120)), "heartbeat interval"),
        (new().namespace("a%b"), "namespace"),
        (new().namespace_v2("a\u{2}"), "namespace"),
        (new().client_id(""), "client id"),
        (new().label("a\nb"), "client id"),
        (new().credentials(rktmq_client::Credentials::new("", "secret")), "access key"),
        (new().credentials(rktmq_client::Credentials::new("key", "")), "secret key"),
    ] {
        assert_error(&settings.connect().await.unwrap_err(), ErrorKind::Invalid, &[field]);
    }
}
