//! `group skip`, a chosen `group redrive`, and `group create` and `delete`.

use rktmq_consumer::{Consumer, Filter, Order};
use rktmq_producer::{Client, Message};
use tokio::runtime::Runtime;

use crate::support::{Site, until};

#[test]
fn a_stuck_message_is_found_skipped_read_and_given_back() {
    let (site, runtime) = (Site::new(), Runtime::new().unwrap());
    let paid = site.put(Message::new("orders", "paid").order_key("order-1"));
    site.put(Message::new("orders", "shipped").order_key("order-1"));
    site.put(Message::new("orders", "junk").key("import-7"));
    let consumer = runtime.block_on(async {
        let client = Client::connect(site.name_server()).await.unwrap();
        let builder = Consumer::builder(&client, "shipping").subscribe("orders", Filter::all());
        builder.order(Order::Key).build().await.unwrap()
    });
    let next = || runtime.block_on(consumer.recv()).unwrap();
    let _stuck = next();
    next().dead_letter_because("no \"order\"\u{1b}[2J");
    let run = |words: &str| site.rktmq(&format!("group {words} -g shipping")).run();

    let skip = format!("skip --id {}", paid.id());
    run(&format!("{skip} --dry-run")).exits(0).says("would have member");
    run("skip --id other").exits(1).says("has a message \"other\"");
    assert_eq!(run(&format!("{skip} -o json")).exits(0).rows()[0]["status"], "skipped");
    next().ack();
    until(|| site.group("shipping").lag("orders") == 0);

    let letters = site.rktmq("read -t %DLQ%shipping -o json").run().exits(0).rows();
    let reasons: Vec<_> = letters.iter().map(|row| &row["meta"]["reason"]).collect();
    assert_eq!(reasons, ["no \"order\" [2J", "an operator skipped it"]);
    assert_eq!(site.rktmq("group list -o json").run().exits(0).rows()[0]["dead_letters"], 2);
    let doctor = site.rktmq("doctor -g shipping -o json").run().exits(0).rows();
    assert!(doctor.iter().any(|row| row["kind"] == "dead_letters"), "{doctor:?}");

    run(&format!("redrive --id {} --id typo", paid.id())).exits(1).says("the id \"typo\"");
    run("redrive --key order-2").exits(1).says("no dead letter with a key");
    run("redrive --dry-run").exits(0).says("its key \"order-1\" have been handled");
    let harmless = run("redrive --key import-7").exits(0).says("give 1 dead letters");
    assert!(!harmless.stderr.contains("warning"), "{}", harmless.stderr);
    assert_eq!(next().body, "junk");
    run(&format!("redrive --id {}", paid.id())).exits(0).says("will come out of order");
    run("redrive").exits(0).says("no dead letters");
    run("delete").exits(1).says("1 running members");
}

#[test]
fn a_group_is_created_and_deleted() {
    let site = Site::new();
    let run = |words: &str| site.rktmq(&format!("group {words}")).run();
    let count = || run("list -o json").exits(0).rows().len();
    assert_eq!(run("create -g shipping -o json").exits(0).rows()[0]["group"], "shipping");
    run("create -g a/b").exits(1).says("group");
    run("create -g shipping --cluster other").exits(1).says("DefaultCluster");
    run("delete -g TOOLS_CONSUMER").exits(1).says("belongs to RocketMQ");
    run("delete -g shipping --dry-run").exits(0).says("would delete group shipping");
    assert_eq!(count(), 1);
    run("delete -g shipping").exits(0);
    assert_eq!(count(), 0);
    run("delete -g shipping").exits(1).says("no broker has a group shipping");
}
