//! An option is read as it was meant, or refused with its cause.

use rktmq_testkit::{Cluster, Message, Version};

use crate::support::{Ended, Site};

/// Plans a reset in a zone that is eight hours ahead of UTC.
fn reset_to(site: &Site, time: &str) -> Ended {
    site.group("shipping").create();
    let reset = site.rktmq("group reset -g shipping -t orders --dry-run");
    reset.arg(&format!("--to={time}")).env("TZ", "CST-8").run()
}

#[test]
fn a_plan_shows_each_form_of_a_time_in_utc() {
    let site = Site::new();
    for (time, meant) in [
        ("2024-01-01 14:56:34", "2024-01-01T06:56:34.000Z"),
        ("2024-01-01#14:56:34:078", "2024-01-01T06:56:34.078Z"),
        ("20240101145634", "2024-01-01T06:56:34.000Z"),
        ("2024-01-01T14:56:34+02:00", "2024-01-01T12:56:34.000Z"),
        ("2024-01-01T14:56:34[UTC]", "2024-01-01T14:56:34.000Z"),
        ("1704120994", "2024-01-01T14:56:34.000Z"),
    ] {
        reset_to(&site, time).exits(0).says(meant);
    }
}

#[test]
fn a_time_of_which_a_part_would_be_dropped_or_misread_is_refused() {
    let site = Site::new();
    for time in [
        "2024-01-01T14:56[Nowhere/City]",
        "2024-01-01T14:56+02:00[UTC]",
        "2024-01-01 14-10",
        "2024-01-01#14:56:34:5",
        "20241301145634",
        "-123456789",
    ] {
        assert_eq!(reset_to(&site, time).status, 2, "{time}");
    }
}

#[test]
fn a_start_in_the_future_is_refused() {
    let site = Site::new();
    let ahead = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::fixed(jiff::tz::offset(8)));
    site.group("shipping").create();
    for words in ["group reset -g shipping --to", "read --since", "consume -g audit -c 0 --from"] {
        let command = site.rktmq(&format!("{words} {} -t orders", ahead.datetime()));
        command.env("TZ", "UTC0").run().exits(2).says("in the future");
    }
    site.rktmq("read -t orders --since now --until 2999-01-01T00:00Z").run().exits(0);
}

#[test]
fn tags_that_are_not_joined_by_two_bars_are_refused() {
    let site = Site::new();
    site.put(Message::new("orders", "x").tag("a,b"));
    for command in ["read", "consume -g audit -c 0"] {
        for tags in ["a,b", "a|b", ""] {
            let ended = site.rktmq(&format!("{command} -t orders --tag={tags}")).run();
            ended.exits(2).says("'paid || shipped'");
        }
    }
    assert_eq!(site.rktmq("read -t orders -o body --tag a,b||").run().exits(0).stdout, "x\n");
    site.rktmq("read -t orders --tag a*").run().exits(0).says("has the tag a*");
}

#[test]
fn no_other_option_is_dropped_in_silence() {
    let site = Site::with(Cluster::builder().brokers(1).version(Version::V4_9_8));
    site.rktmq("read -t orders --queue 0,7").run().exits(1).says("has no queue \"7\"");
    site.rktmq("group lag -g shipping --watch 10ms").run().exits(2).says("100ms");
    site.rktmq("topic create -t steps --type fifo").run().exits(0).says("--type has no effect");
}
