//! Creating, listing and deleting topics.

use rktmq_client::protocol::Version;
use rktmq_client::protocol::header::CreateTopic;
use rktmq_client::protocol::route::ClusterInfo;
use rktmq_client::{MessageType, NewTopic, Permission, TopicReport};

use crate::*;

const CREATE: RequestCode = RequestCode::UPDATE_AND_CREATE_TOPIC;

fn last_created(broker: &Server) -> Option<CreateTopic> {
    broker.requests_of(CREATE).pop().map(|request| request.parse().unwrap())
}

fn results(report: &TopicReport) -> Vec<(&str, Option<ErrorKind>)> {
    let kind = |result: &Result<(), Error>| result.as_ref().err().map(Error::kind);
    report.results.iter().map(|(server, result)| (server.as_str(), kind(result))).collect()
}

#[tokio::test(start_paused = true)]
async fn a_topic_is_created_on_every_master_with_its_queues_and_type() {
    let (cluster, client) = start(kit().slaves()).await;
    // GO_AWAY means that nothing was done, so the request is sent again.
    cluster.broker(0).fail_requests(CREATE, [Fault::go_away(), Fault::go_away()]);
    let topic = NewTopic::new("new").queues(1).message_type(MessageType::Fifo);
    let report = client.create_topic(topic).await.unwrap();
    assert_eq!(results(&report), [("broker-a", None), ("broker-b", None)]);
    assert_eq!(queues(&client.route("new").await.unwrap()), "a/0 b/0");
    let sent = last_created(&cluster.broker(1)).unwrap();
    assert_eq!((sent.perm, sent.attributes.as_deref()), (6, Some("+message.type=FIFO")));
    assert_eq!(last_created(&cluster.slaves()[0]), None);
    assert_eq!(
        client.topics().await.unwrap(),
        ["DefaultCluster_REPLY_TOPIC", "TBW102", "new", TOPIC]
    );
}

#[tokio::test(start_paused = true)]
async fn one_broker_that_fails_is_reported_beside_the_others() {
    let refusal = Fault::error(ResponseCode::NO_PERMISSION, "admins only");
    for (fault, kind) in [(refusal, ErrorKind::Denied), (Fault::hang(), ErrorKind::Timeout)] {
        let (cluster, client) = start(kit()).await;
        cluster.broker(1).fail_requests(CREATE, [fault]);
        let error = client.create_topic("new").await.unwrap_err();
        assert_error(&error, kind, &["create topic new on 1 of 2", "broker-b", "extend"]);
        assert_eq!(
            results(error.report().unwrap()),
            [("broker-a", None), ("broker-b", Some(kind))]
        );
        client.create_topic(NewTopic::new("new").extend()).await.unwrap();
        assert!(cluster.broker(1).topics().contains(&"new".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn creation_waits_until_the_route_shows() {
    let (cluster, client) = start(kit()).await;
    let (name_server, start) = (&cluster.name_servers()[0], Instant::now());
    name_server.set_route("new", None);
    let shows_late = async {
        sleep(secs(20)).await;
        name_server.reset_route("new");
    };
    let create = async { client.create_topic("new").await.map(|_| start.elapsed().as_secs()) };
    assert_eq!(tokio::join!(create, shows_late).0.unwrap(), 20);

    name_server.set_route("never", None);
    assert_error(
        &client.create_topic("never").await.unwrap_err(),
        ErrorKind::Timeout,
        &["namesrvAddr"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_topic_can_go_beside_another_and_then_no_route_is_borrowed_for_it() {
    let (cluster, client) = start(kit()).await;
    cluster.broker(1).create_topic("key", 4);
    assert!(client.route("new").await.unwrap().is_borrowed());
    client.create_topic(NewTopic::new("new").queues(1).beside("key")).await.unwrap();
    assert_eq!(last_created(&cluster.broker(0)), None);
    assert_eq!(queues(&client.route("new").await.unwrap()), "b/0");

    let error = client.create_topic(NewTopic::new("new").beside("absent")).await.unwrap_err();
    assert_error(&error, ErrorKind::TopicNotFound, &["absent"]);
}

#[tokio::test(start_paused = true)]
async fn among_several_clusters_one_must_be_named() {
    let (cluster, client) = start(kit()).await;
    let mut info: ClusterInfo = client.cluster_info().await.unwrap();
    info.brokers.get_mut("broker-b").unwrap().cluster = "Other".into();
    cluster.name_servers()[0].script(move |request| {
        let is_wanted = request.request_code() == RequestCode::GET_BROKER_CLUSTER_INFO;
        is_wanted.then(|| Fault::body(request.response(ResponseCode::SUCCESS, &info).body))
    });
    for topic in [NewTopic::new("new"), NewTopic::new("new").cluster("Typo")] {
        let error = client.create_topic(topic).await.unwrap_err();
        assert_error(&error, ErrorKind::Invalid, &["DefaultCluster", "Other"]);
    }
    let report = client.create_topic(NewTopic::new("new").cluster("Other")).await.unwrap();
    assert_eq!(results(&report), [("broker-b", None)]);
}

#[tokio::test(start_paused = true)]
async fn creating_again_changes_only_what_was_set_and_hides_no_queue() {
    let (cluster, client) = start(kit()).await;
    cluster.broker(0).set_read_only(TOPIC, true);
    client.route(TOPIC).await.unwrap();
    let sent = || last_created(&cluster.broker(0)).map(|t| (t.read_queues, t.write_queues, t.perm));
    client.create_topic(TOPIC).await.unwrap();
    assert_eq!(sent(), None);
    client.create_topic(NewTopic::new(TOPIC).queues(1)).await.unwrap();
    assert_eq!(sent(), Some((2, 1, 4)));
    assert_eq!(queues(&client.route(TOPIC).await.unwrap()), "b/0");
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_created_says_why() {
    let (cluster, client) = start(kit()).await;
    for (topic, field) in [
        (NewTopic::new("TBW102"), "invalid topic"),
        (NewTopic::new("a b"), "invalid topic"),
        (NewTopic::new("new").queues(0), "invalid queues"),
        (NewTopic::new("new").queues(1025), "invalid queues"),
    ] {
        assert_error(&client.create_topic(topic).await.unwrap_err(), ErrorKind::Invalid, &[field]);
    }
    assert_error(&client.delete_topic("TBW102").await.unwrap_err(), ErrorKind::Invalid, &["topic"]);
    assert_eq!(cluster.broker(0).requests(), []);
    for (kit, kind, remedy) in [
        (kit().brokers(0), ErrorKind::NoMaster, "know no broker"),
        (kit().proxy(), ErrorKind::Unsupported, "connect to the name servers"),
    ] {
        let (_cluster, client) = start(kit).await;
        assert_error(&client.create_topic("new").await.unwrap_err(), kind, &[remedy]);
    }
}

#[tokio::test(start_paused = true)]
async fn name_servers_forget_a_topic_only_after_all_its_brokers_have() {
    let (cluster, client) = start(kit().name_servers(2).auto_create(false)).await;
    let listing = || cluster.name_servers().iter().filter_map(|server| server.route(TOPIC)).count();
    client.route(TOPIC).await.unwrap();
    cluster.broker(0).fail_requests(RequestCode::DELETE_TOPIC_IN_BROKER, [Fault::busy()]);
    assert_error(&client.delete_topic(TOPIC).await.unwrap_err(), ErrorKind::Busy, &["broker-a"]);
    assert_eq!(listing(), 2);

    assert_eq!((client.delete_topic(TOPIC).await.unwrap().results.len(), listing()), (4, 0));
    assert!(cluster.brokers().iter().all(|broker| !broker.topics().contains(&TOPIC.into())));
    assert_error(&client.route(TOPIC).await.unwrap_err(), ErrorKind::TopicNotFound, &[TOPIC]);
}

#[tokio::test(start_paused = true)]
async fn the_permission_in_a_drained_route_is_not_written_back() {
    for version in [Version::V4_9_8, Version::V5_3_3] {
        let (cluster, client) = start(kit().brokers(1).version(version)).await;
        let mut drained = cluster.name_servers()[0].route(TOPIC).unwrap();
        drained.queues[0].perm = 4;
        cluster.name_servers()[0].set_route(TOPIC, Some(drained));
        let sent = || last_created(&cluster.broker(0)).map(|topic| topic.perm);
        client.create_topic(NewTopic::new(TOPIC).message_type(MessageType::Fifo)).await.unwrap();
        assert_eq!(sent(), Some(6));
        client.create_topic(NewTopic::new(TOPIC).permission(Permission::WriteOnly)).await.unwrap();
        assert_eq!(sent(), Some(2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_name_servers_forgot_is_not_reset() {
    let (cluster, client) = start(kit()).await;
    cluster.broker(0).create_topic("old", 3);
    let forget = rktmq_client::protocol::header::DeleteTopicInNameServer {
        topic: "old".into(),
        cluster: None,
    };
    client.call(&cluster.name_servers()[0].address(), &forget).await.unwrap();
    client.create_topic("old").await.unwrap();
    assert_eq!(queues(&client.fetch_route("old").await.unwrap()), "a/0 a/1 a/2");
}

#[tokio::test(start_paused = true)]
async fn a_topic_is_not_extended_from_a_broker_that_does_not_answer() {
    let (cluster, client) = start(kit()).await;
    cluster.broker(0).create_topic("old", 3);
    cluster.broker(0).freeze();
    let error = client.create_topic(NewTopic::new("old").extend()).await.unwrap_err();
    assert_error(&error, ErrorKind::Timeout, &["create topic old"]);
    assert_eq!(last_created(&cluster.broker(1)), None);
}

#[tokio::test(start_paused = true)]
async fn a_topic_in_two_clusters_is_deleted_only_where_it_is_named() {
    let (cluster, client) = start(kit()).await;
    let name_server = &cluster.name_servers()[0];
    let mut route = name_server.route(TOPIC).unwrap();
    route.brokers[1].cluster = "Other".into();
    name_server.set_route(TOPIC, Some(route));
    let holders =
        || cluster.brokers().iter().filter(|b| b.topics().contains(&TOPIC.into())).count();
    for refused in [client.delete_topic(TOPIC).await, client.delete_topic_in(TOPIC, "Typo").await] {
        assert_error(&refused.unwrap_err(), ErrorKind::Invalid, &["DefaultCluster", "Other"]);
    }
    name_server.set_version(Version(397));
    let error = client.delete_topic_in(TOPIC, "Other").await.unwrap_err();
    assert_error(&error, ErrorKind::Unsupported, &["4.9.2", "every cluster"]);
    assert_eq!(holders(), 2);

    name_server.set_version(Version::V4_9_8);
    let report = client.delete_topic_in(TOPIC, "Other").await.unwrap();
    assert_eq!((results(&report)[0], holders()), (("broker-b", None), 1));
}
