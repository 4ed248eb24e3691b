//! Name servers that are dead, hung, restarted, in disagreement or behind a host name.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use rktmq_client::{Stream, Transport};

use crate::*;

#[tokio::test(start_paused = true)]
async fn lists_are_read_as_people_write_them() {
    let cluster = kit().name_servers(2).start().await.unwrap();
    let connect = |list: &str| Client::builder(list).transport(cluster.transport()).connect();
    let (a, b) = cluster.name_server().split_once(';').unwrap();
    for list in [format!("{a};{b};"), format!(" {a}, {b}\r\n"), format!("{a} http://{b} {a}")] {
        let asked =
            || cluster.name_servers().iter().map(|ns| lookups(ns, TOPIC)).collect::<Vec<_>>();
        let before = asked();
        connect(&list).await.unwrap().fetch_route(TOPIC).await.unwrap();
        assert_eq!(asked(), [before[0] + 1, before[1] + 1], "{list}");
    }
    assert_error(&connect(" ;").await.unwrap_err(), ErrorKind::Invalid, &["name servers"]);
    assert_error(&connect(&format!("{a};mq")).await.unwrap_err(), ErrorKind::Invalid, &["\"mq\""]);
}

#[tokio::test(start_paused = true)]
async fn connecting_names_every_server_that_failed_and_a_lazy_client_waits_for_them() {
    let cluster = kit().name_servers(2).start().await.unwrap();
    let [dead, hung] = &cluster.name_servers()[..] else { unreachable!() };
    dead.stop();
    hung.freeze();
    let words = [format!("connect to {}", dead.address()), format!("from {}", hung.address())];
    let error = builder(&cluster).connect().await.unwrap_err();
    assert_error(&error, ErrorKind::NameServerUnreachable, &[&words[0], &words[1]]);
    assert!(!error.to_string().contains("brokerIP1"), "{error}");

    let client = builder(&cluster).connect_lazy().unwrap();
    assert!(client.route(TOPIC).await.is_err());
    hung.thaw();
    assert!(client.route(TOPIC).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_hung_or_dead_server_costs_one_short_wait_at_most() {
    for (bad, fail) in [(0, Server::freeze as fn(&Server)), (1, Server::freeze), (0, Server::stop)]
    {
        let (cluster, client) = start(kit().name_servers(2)).await;
        fail(&cluster.name_servers()[bad]);
        let start = Instant::now();
        for _ in 0..10 {
            client.fetch_route(TOPIC).await.unwrap();
        }
        assert!(start.elapsed() <= secs(1) / 4, "{:?}", start.elapsed());

        // It is still asked, so it takes over at once.
        cluster.name_servers()[bad].restart().unwrap();
        cluster.broker(0).register();
        cluster.name_servers()[1 - bad].stop();
        settle().await;
        client.fetch_route(TOPIC).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_fullest_answer_wins_a_disagreement() {
    let (cluster, client) = start(kit().name_servers(2)).await;
    let servers = cluster.name_servers();
    let mut partial = servers[0].route(TOPIC).unwrap();
    partial.brokers.pop();
    partial.queues.pop();
    for (wrong, right) in [(&servers[0], &servers[1]), (&servers[1], &servers[0])] {
        // A denial proves nothing, so it starts no countdown for the others.
        for (route, lag) in [(None, secs(2)), (Some(partial.clone()), secs(1) / 10)] {
            wrong.set_route(TOPIC, route);
            right.fail_requests(GET_ROUTE, [Fault::delay(lag)]);
            assert_eq!(queues(&client.fetch_route(TOPIC).await.unwrap()), "a/0 a/1 b/0 b/1");
            wrong.reset_route(TOPIC);
        }
        wrong.fail_requests(GET_ROUTE, [Fault::body("broken")]);
        client.fetch_route(TOPIC).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_denial_is_not_put_in_the_mouth_of_a_silent_server() {
    let (cluster, client) = start(kit().name_servers(2)).await;
    let [hung, restarted] = &cluster.name_servers()[..] else { unreachable!() };
    hung.freeze();
    restarted.restart().unwrap();
    settle().await;
    let silent = format!("{} without an answer", hung.address());
    assert_error(&client.route(TOPIC).await.unwrap_err(), ErrorKind::TopicNotFound, &[&silent]);
}

#[tokio::test(start_paused = true)]
async fn a_route_stays_whole_while_a_name_server_is_down_and_learns_its_brokers_again() {
    let (cluster, client) = start(kit()).await;
    let (name_server, _group) = (&cluster.name_servers()[0], join_producer(&client, "g"));
    let first = client.route(TOPIC).await.unwrap();
    let stays_for = async |seconds: u64| {
        for _ in 0..seconds {
            client.link().watch_route(TOPIC).suspect();
            sleep(secs(1)).await;
            assert_eq!(client.route(TOPIC).await.unwrap().write_queues(), first.write_queues());
        }
    };
    name_server.stop();
    stays_for(200).await;
    name_server.restart().unwrap();
    stays_for(10).await;
    cluster.broker(1).register();
    stays_for(100).await;
}

#[tokio::test(start_paused = true)]
async fn a_broker_is_dropped_soon_if_it_lost_the_topic_and_late_if_it_left() {
    let (cluster, client) = start(kit().brokers(3)).await;
    let _group = join_producer(&client, "g");
    client.route(TOPIC).await.unwrap();
    settle().await;
    cluster.broker(0).delete_topic(TOPIC);
    sleep(secs(37)).await;
    assert_eq!(queues(&client.route(TOPIC).await.unwrap()), "b/0 b/1 c/0 c/1");
    cluster.broker(1).stop();
    sleep(secs(590)).await;
    assert!(client.route(TOPIC).await.unwrap().is_absent("broker-b"));
    sleep(secs(20)).await;
    assert_eq!(queues(&client.route(TOPIC).await.unwrap()), "c/0 c/1");
}

#[tokio::test(start_paused = true)]
async fn a_topic_whose_brokers_are_down_is_not_made_on_others() {
    let (cluster, client) = start(kit()).await;
    cluster.broker(0).create_topic("only-a", 1);
    let producer = new_producer(&client, "g").await;
    producer.send(Message::new("only-a", "paid")).await.unwrap();
    cluster.broker(0).stop();
    for _ in 0..20 {
        producer.send(Message::new("only-a", "paid")).await.unwrap_err();
    }
    assert_eq!(cluster.broker(1).sends(), []);
}

/// Resolves every name to what the test has put in; `None` is a failure.
struct Resolver<T>(T, Arc<Mutex<Option<Vec<IpAddr>>>>);

#[rktmq_client::async_trait]
impl<T: Transport> Transport for Resolver<T> {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        self.0.connect(address).await
    }

    async fn resolve(&self, _: &str) -> io::Result<Vec<IpAddr>> {
        self.1.lock().unwrap().clone().ok_or(io::ErrorKind::NotFound.into())
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_name_is_resolved_again_and_all_its_records_are_used() {
    let cluster = kit().name_servers(3).start().await.unwrap();
    let (servers, records) = (cluster.name_servers(), Arc::new(Mutex::new(None)));
    let point_at = |chosen: &[usize]| {
        *records.lock().unwrap() = chosen.iter().map(|&n| servers[n].address().ip()).collect();
    };
    let name = format!("ns.mq.test:{}", servers[0].address().port());
    let connect =
        || Client::builder(&name).transport(Resolver(cluster.transport(), records.clone()));
    assert_error(
        &connect().connect().await.unwrap_err(),
        ErrorKind::NameServerUnreachable,
        &[&name],
    );

    point_at(&[0]);
    let client = connect().connect().await.unwrap();
    client.route(TOPIC).await.unwrap();
    servers[..2].iter().for_each(|server| server.set_route(TOPIC, None));
    point_at(&[1, 2]);
    cluster.broker(0).create_topic(TOPIC, 1);
    sleep(secs(32)).await;
    assert_eq!(queues(&client.route(TOPIC).await.unwrap()), "a/0 b/0 b/1");
    assert!(servers.iter().map(|server| server.connections()).eq([0, 1, 1]));

    *records.lock().unwrap() = None;
    sleep(secs(60)).await;
    client.fetch_route(TOPIC).await.expect("the last records outlive the resolver");
}

#[tokio::test(start_paused = true)]
async fn a_slave_that_registers_before_its_master_moves_no_key() {
    let (cluster, client) = start(kit().slaves()).await;
    let _group = join_producer(&client, "g");
    client.route(TOPIC).await.unwrap();
    settle().await;
    let before = queues(&client.route(TOPIC).await.unwrap());
    cluster.name_servers()[0].restart().unwrap();
    cluster.broker(0).register();
    cluster.slaves().iter().for_each(|slave| slave.register());
    client.link().watch_route(TOPIC).suspect();
    sleep(secs(3)).await;
    assert_eq!(queues(&client.route(TOPIC).await.unwrap()), before);
}

#[tokio::test(start_paused = true)]
async fn behind_the_proxy_a_broker_that_left_is_absent_to_senders_and_gone_to_readers() {
    let (cluster, client) = start(kit().proxy()).await;
    let _group = join_producer(&client, "g");
    client.route(TOPIC).await.unwrap();
    settle().await;
    cluster.broker(0).unregister();
    client.link().watch_route(TOPIC).suspect();
    sleep(secs(3)).await;
    assert!(client.route(TOPIC).await.unwrap().is_absent("broker-a"));
    assert_eq!(queues(&client.link().watch_route(TOPIC).get().await.unwrap()), "b/0 b/1");
}
