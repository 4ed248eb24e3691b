//! `consume`, and `group` on what it leaves.

use rktmq_producer::Message;
use rustix::process::Signal;

use crate::support::{Site, until};

const CONSUME: &str = "consume --topic orders --group shipping";

fn filled(count: usize) -> Site {
    let site = Site::new();
    for number in 0..count {
        site.put(Message::new("orders", number.to_string()).tag(["even", "odd"][number % 2]));
    }
    site
}

#[test]
fn a_count_acks_what_was_printed_and_leaves_the_rest_untouched() {
    let site = filled(10);
    let run = |options: &str| site.rktmq(&format!("{CONSUME} -o body {options}")).run().exits(0);
    assert_eq!(run("--count 3").stdout, "0\n1\n2\n");
    assert_eq!(run("--count 2 --ordered").stdout, "3\n4\n");
    assert_eq!(run("--count 2 --tag even").stdout, "6\n8\n");
    assert!(site.group("shipping").retries().is_empty());
}

#[test]
fn an_interrupt_commits_and_leaves_the_group() {
    for signal in [Signal::INT, Signal::TERM] {
        let site = filled(1);
        let mut consume = site.rktmq(&format!("{CONSUME} --output json")).spawn();
        assert_eq!(consume.row()["body"], "0");
        consume.signal(signal);
        consume.wait().exits(0);
        let group = site.group("shipping");
        assert_eq!((group.lag("orders"), group.members().len()), (0, 0));
    }
}

#[test]
fn a_row_that_cannot_be_written_is_neither_acked_nor_failed() {
    let site = Site::new();
    let consume = site.rktmq(CONSUME).stdout_to("/dev/full").spawn();
    site.put(Message::new("orders", "x"));
    consume.wait().exits(1).says("No space");
    assert_eq!(site.group("shipping").lag("orders"), 1);
    assert!(site.group("shipping").retries().is_empty());

    let mut idle = site.rktmq("consume --topic orders --group new --from latest").spawn();
    drop(idle.child.stdout.take());
    idle.wait().exits(0);
}

#[test]
fn exec_gets_a_message_as_data_and_its_status_settles_it() {
    let (site, hostile) = (Site::new(), "$(echo${IFS}run)`echo`;'\"\0");
    site.put(Message::new("orders", vec![b'x'; 1 << 20]).tag("fail"));
    site.put(
        Message::new("orders", "`echo body`").tag(hostile).key("a").key("b").property("p", hostile),
    );
    let script = r#"[ "$RKTMQ_MESSAGE_TAG" != fail ] || exit 3
        cat; printf '|%s' "$RKTMQ_MESSAGE_TAG" "$RKTMQ_MESSAGE_KEYS" "$RKTMQ_MESSAGE_PROPERTIES" "$RKTMQ_MESSAGE_ATTEMPT""#;
    let consume = site.rktmq(&format!("{CONSUME} --count 2 --exec")).arg(script);
    let ended = consume.env("PATH", "/usr/bin:/bin").run().exits(0).says("exit status: 3");
    let expected =
        r#"`echo body`|$(echo${IFS}run)`echo`;'"�|a b|{"p":"$(echo${IFS}run)`echo`;'\"\u0000"}|1"#;
    assert_eq!(ended.stdout, expected);
    let group = site.group("shipping");
    assert_eq!((group.retries().len(), group.lag("orders")), (1, 0));
}

#[test]
fn a_reset_shows_its_plan_and_asks_only_on_a_terminal() {
    let site = filled(10);
    site.rktmq(&format!("{CONSUME} --count 4")).run().exits(0);
    let reset = |options: &str| site.rktmq(&format!("group reset --group shipping {options}"));
    let lag =
        || site.rktmq("group lag --group shipping --topic orders -o json").run().column("lag");

    let plan = reset("--to latest --dry-run -o json").run().exits(0).says("again and skips 6");
    assert_eq!([plan.column("from"), plan.column("to"), lag()], [["4"], ["10"], ["6"]]);
    reset("--to latest").answer("n\n").exits(1).says("[y/N]").says("nothing was changed");
    assert_eq!(lag(), ["6"]);
    reset("--to latest").answer("y\n").exits(0);
    assert_eq!(lag(), ["0"]);
    reset("--to 1h --yes").answer("").exits(0).says("reads 10 messages again");
    assert_eq!(lag(), ["10"]);
    reset("--to end").run().exits(0);
    assert_eq!(lag(), ["0"]);
    reset("--to 15").run().exits(2).says("needs a unit");
}

#[test]
fn dead_letters_show_their_first_topic_and_are_redriven_once() {
    let site = filled(1);
    site.dead_letter("shipping");
    let text = site.rktmq("read --topic %DLQ%shipping").run().exits(0).stdout;
    assert!(
        text.starts_with("20") && text.contains(" original_topic=orders failures=1 "),
        "{text}"
    );
    let redrive = || site.rktmq("group redrive --group shipping -o json").run().exits(0);
    assert_eq!(redrive().says("give 1 dead letters").column("messages"), ["1"]);
    assert_eq!(redrive().says("no dead letters").stdout, "");

    let row = site.rktmq(&format!("{CONSUME} --count 1 -o json")).run().exits(0).rows().remove(0);
    assert_eq!(row["meta"]["original_topic"], "orders");
    assert_eq!(row["meta"]["id"], site.messages("orders")[0].id());
}

#[test]
fn a_group_is_listed_watched_and_diagnosed() {
    let site = filled(0);
    site.rktmq("doctor --group shipping").run().exits(1);
    let consume = site.rktmq(CONSUME).spawn();
    let members = || site.rktmq("group members --group shipping -o json").run();
    until(|| members().stdout.contains("orders/broker-a/0"));
    let table = site.rktmq("group list").run().exits(0).stdout;
    assert!(
        table.starts_with("GROUP     MEMBERS  LAG  DEAD  TOPICS\nshipping  1        0 "),
        "{table}"
    );
    site.rktmq("doctor --group shipping").run().exits(0);

    let mut watch = site.rktmq("group lag -g shipping -t orders --watch 100ms -o json").spawn();
    assert_eq!(watch.row()["owners"][0], members().rows()[0]["id"]);
    drop(consume);
    site.put(Message::new("orders", "waits"));
    until(|| watch.row()["oldest_age_ms"].is_u64());
    watch.signal(Signal::INT);
    watch.wait().exits(0);
    assert_eq!(site.rktmq("doctor --group shipping -o json").run().problems(), ["no_members"]);
}
