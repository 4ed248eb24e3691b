//! A figure that could not be learned is shown as unknown.

use rktmq_testkit::{Cluster, Fault, Message, RequestCode, ResponseCode, Version};

use crate::support::{Site, until};

/// Two brokers, with one waiting message on each.
fn waiting(builder: rktmq_testkit::Builder) -> Site {
    let site = Site::with(builder);
    for queue in site.queues("orders") {
        queue.put(Message::new("orders", "x"));
        site.group("shipping").set_offset(queue.name(), 0);
    }
    site
}

fn refuse(site: &Site, code: RequestCode) {
    site.broker(0).script(move |request| {
        let refusal = Fault::error(ResponseCode::NO_PERMISSION, "User:shop has no permission");
        (request.request_code() == code).then_some(refusal)
    });
}

#[test]
fn totals_are_unknown_while_a_broker_does_not_answer() {
    let site = waiting(Cluster::builder());
    site.broker(1).script(|_| Some(Fault::disconnect()));
    let run = |words: &str| site.rktmq(words).run().exits(1);

    let lag = run("group lag -g shipping -o json").says("total lag: unknown");
    assert_eq!([lag.column("lag"), lag.column("owners")], [["1"], ["null"]]);
    let list = run("group list -o json");
    assert_eq!([list.column("members"), list.column("lag")], [["null"], ["null"]]);
    assert!(run("group list").stdout.contains("shipping  ?        ?"));
    run("topic show -t orders").says("total messages: unknown");
    let topics = run("topic list --long -o json");
    assert_eq!([topics.column("queues"), topics.column("messages")], [["null"], ["null"]]);
    let doctor = run("doctor -g shipping").stdout;
    assert!(doctor.contains("the brokers that answered"), "{doctor}");
    assert!(doctor.contains("an unknown number of messages"), "{doctor}");
}

#[test]
fn a_group_whose_progress_is_refused_stays_in_the_list() {
    let site = waiting(Cluster::builder().brokers(1));
    refuse(&site, RequestCode::GET_CONSUME_STATS);
    let list = site.rktmq("group list -o json").run().exits(1);
    assert_eq!([list.column("members"), list.column("lag")], [["0"], ["null"]]);
}

#[test]
fn an_offset_beyond_the_end_leaves_the_lag_unknown() {
    let site = waiting(Cluster::builder().brokers(1).version(Version::V4_9_8));
    site.group("shipping").set_offset(site.queues("orders")[0].name(), 20);
    let lag = site.rktmq("group lag -g shipping -o json").run().exits(1).says("beyond the end");
    assert_eq!(lag.says("total lag: unknown").column("lag"), ["null"]);
    let list = site.rktmq("group list -o json").run().exits(1).says("beyond the end");
    assert_eq!(list.column("lag"), ["null"]);
}

#[test]
fn what_an_account_may_not_see_is_a_question_mark() {
    let site = waiting(Cluster::builder().brokers(1));
    refuse(&site, RequestCode::PULL_MESSAGE);
    let lag = site.rktmq("group lag -g shipping").run().exits(0).says("total lag: 1").stdout;
    assert!(lag.ends_with("1    1    ?       -\n"), "{lag}");

    refuse(&site, RequestCode::GET_TOPIC_CONFIG);
    let topic = site.rktmq("topic show -t orders").run().exits(0).stdout;
    assert!(topic.contains("broker-a/0  ?"), "{topic}");

    refuse(&site, RequestCode::GET_BROKER_RUNTIME_INFO);
    assert!(site.rktmq("doctor").run().exits(0).stdout.contains("its disk use is unknown"));

    refuse(&site, RequestCode::GET_CONSUMER_RUNNING_INFO);
    let _member = site.rktmq("consume -t orders -g shipping").spawn();
    until(|| !site.group("shipping").members().is_empty());
    let members = site.rktmq("group members -g shipping").run().exits(0).stdout;
    assert!(members.ends_with("?       ?\n"), "{members}");
}

#[test]
fn the_proxy_does_not_know_what_waits_for_a_group_without_members() {
    let site = waiting(Cluster::builder().proxy());
    let doctor = site.rktmq("doctor -g shipping").run().exits(1).stdout;
    assert!(doctor.contains("an unknown number of messages"), "{doctor}");
}

#[test]
fn brokers_do_not_know_the_lag_of_a_broadcasting_group() {
    let site = waiting(Cluster::builder().brokers(1));
    let _member = site.broadcast("alerts");
    site.rktmq("group lag -g alerts").run().exits(1).says("is broadcasting");
    assert_eq!(site.rktmq("group list -o json").run().exits(0).column("lag"), ["null", "1"]);
    assert!(site.rktmq("doctor -g alerts").run().exits(0).stdout.contains("lag: unknown"));
}

#[test]
fn a_plan_counts_no_messages_in_a_queue_without_an_offset() {
    let site = Site::new();
    site.put(Message::new("orders", "x"));
    site.group("shipping").create();
    let reset = site.rktmq("group reset -g shipping -t orders --to latest --dry-run").run();
    reset.exits(0).says("It has no offset in 1 of them");
}
