//! What `send` reports, and how it ends.

use std::io::Write;
use std::time::Duration;

use rktmq_testkit::{Cluster, Fault, ResponseCode};
use rustix::process::Signal;
use serde_json::json;

use crate::support::{Site, until};

const SEND: &str = "send --topic orders --output json";
const HELD_BACK: &str = "an earlier line with its order key failed";

#[test]
fn receipts_appear_while_the_input_is_open() {
    let site = Site::new();
    let weak = Fault::error(ResponseCode::FLUSH_DISK_TIMEOUT, "").after_storing();
    site.broker(0).fail_sends([Fault::none(), weak]);
    let mut send = site.rktmq(SEND).spawn();
    for (offset, durability) in ["ok", "flush_disk_timeout"].into_iter().enumerate() {
        send.write("a\n");
        let (receipt, stored) = (send.row(), site.messages("orders"));
        let expected = json!({
            "line": offset + 1, "status": "stored", "id": stored[offset].id(),
            "durability": durability, "broker": "broker-a", "queue": 0, "offset": offset,
        });
        assert_eq!(receipt, expected);
    }
    drop(send.child.stdin.take());
    send.wait().exits(0).says("2 stored (1 with weaker durability)");
}

#[test]
fn a_refusal_and_a_lost_answer_are_told_apart() {
    let site = Site::new();
    site.broker(0).fail_sends([Fault::error(ResponseCode::MESSAGE_ILLEGAL, "\u{1b}[2Jno")]);
    let ended =
        site.rktmq("send --topic orders").feed("a\n").exits(1).says("1 not stored (line 1)");
    assert!(ended.stdout.is_empty() && !ended.stderr.contains('\u{1b}'), "{ended:?}");

    site.broker(0).script_sends(|_| Some(Fault::hang().after_storing()));
    let ended = site.rktmq(&format!("{SEND} --timeout 2s")).feed("b\n").exits(1);
    assert_eq!(ended.column("status"), ["maybe_stored"]);
    assert_eq!(ended.column("id")[0], site.messages("orders")[0].id());
}

#[test]
fn an_interrupt_drains_and_names_the_first_line_that_was_not_sent() {
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let site = Site::new();
        site.broker(0).fail_sends([Fault::delay(Duration::from_millis(500))]);
        let mut send = site.rktmq(SEND).spawn();
        send.write("whole\nhalf a li");
        until(|| !site.bodies().is_empty());
        send.signal(signal);
        let ended = send.wait().exits(status).says("line 2 and any after it were not stored");
        assert_eq!(ended.column("status"), ["stored"]);
        assert_eq!(site.bodies(), ["whole"]);
    }
}

#[test]
fn a_second_interrupt_does_not_wait_for_the_broker() {
    let site = Site::new();
    site.broker(0).script_sends(|_| Some(Fault::hang()));
    let mut send = site.rktmq(&format!("{SEND} --timeout 1h")).spawn();
    send.write("stuck\n");
    until(|| !site.broker(0).sends().is_empty());
    // Two of one kind could arrive as one.
    send.signal(Signal::INT);
    send.signal(Signal::TERM);
    let ended = send.wait().says("may have been stored");
    assert!([130, 143].contains(&ended.status), "{ended:?}");
}

#[test]
fn an_unread_output_stops_the_intake_and_loses_no_receipt() {
    let site = Site::new();
    let mut send = site.rktmq(SEND).spawn();
    let mut stdin = send.child.stdin.take().unwrap();
    std::thread::spawn(move || while stdin.write_all("again\n".repeat(1000).as_bytes()).is_ok() {});
    let mut seen = 0;
    until(|| {
        std::thread::sleep(Duration::from_millis(200));
        let before = std::mem::replace(&mut seen, site.messages("orders").len());
        seen > 100 && seen == before
    });
    send.signal(Signal::INT);
    let (ended, stored) = (send.wait().exits(130), site.messages("orders").len());
    assert!(stored < 20_000, "{stored} were taken in");
    assert_eq!(ended.stdout.matches("\"stored\"").count(), stored);
    ended.says(&format!("line {} and any after it", stored + 1));
}

#[test]
fn a_closed_output_stops_an_endless_input() {
    let site = Site::new();
    let mut send = site.rktmq(SEND).spawn();
    drop(send.child.stdout.take());
    let mut stdin = send.child.stdin.take().unwrap();
    until(|| stdin.write_all(b"again\n").is_err());
    let ended = send.wait().exits(1);
    let ended = ended.says(&format!("line {} and any after it", site.bodies().len() + 1));
    assert!(!ended.stderr.contains("pipe"), "{ended:?}");
}

#[test]
fn what_would_fail_every_line_is_one_error() {
    let site = Site::with(Cluster::builder().auto_create(false));
    for (options, cause) in [
        ("--topic absent", "does not exist"),
        ("--topic a.b", "invalid topic"),
        ("--topic orders --property TAGS=x", "reserves this name"),
        ("--topic orders --property x", "not NAME=VALUE"),
    ] {
        let ended = site.rktmq(&format!("send {options}")).feed("a\nb\n").exits(1).says(cause);
        assert_eq!(ended.stderr.lines().count(), 1);
    }
    site.rktmq("send --topic orders --delay 3").run().exits(2).says("unit");
    site.rktmq("send --topic orders").run().exits(0).says("0 stored");
}

#[test]
fn quiet_prints_only_failures() {
    let ended = Site::new().rktmq(&format!("{SEND} --quiet")).feed(b"a\n\xff\nb\n").exits(1);
    assert_eq!(ended.column("line"), ["2"]);
}

#[test]
fn a_backlog_longer_than_the_timeout_does_not_expire() {
    let site = Site::new();
    site.broker(0).script_sends(|_| Some(Fault::delay(Duration::from_millis(50))));
    // Ordered and delayed, they go one at a time: 4 s in all.
    let send = site.rktmq(&format!("{SEND} --order-key one --delay-level 1 --timeout 3s"));
    send.feed("a\n".repeat(80)).exits(0).says("80 stored");
}

#[test]
fn lines_of_one_key_share_requests() {
    let site = Site::new();
    let send = site.rktmq(&format!("{SEND} --order-key one --timeout 1h"));
    site.broker(0).script_sends(|_| Some(Fault::delay(Duration::from_millis(20))));
    send.feed("a\n".repeat(4000)).exits(0);
    let requests = site.broker(0).sends().len();
    assert!(requests < 400, "{requests} requests");
}

#[test]
fn a_failed_send_stops_its_order_key_and_no_other() {
    let site = Site::new();
    site.broker(0).fail_sends([Fault::error(ResponseCode::MESSAGE_ILLEGAL, "no")]);
    let mut send = site.rktmq(&format!("{SEND} --input jsonl")).spawn();
    let rows = [Some("a"), Some("a"), Some("b"), None].map(|key| {
        send.write(&format!("{}\n", json!({"body": key.unwrap_or("none"), "order_key": key})));
        send.row()
    });
    assert!(rows[1]["error"].as_str().unwrap().starts_with(HELD_BACK));
    drop(send.child.stdin.take());
    send.wait().exits(1).says("2 not stored (lines 1-2)");
    assert_eq!(site.bodies(), ["b", "none"]);
}

#[test]
fn a_malformed_row_stops_its_order_key() {
    let site = Site::new();
    let rows = [
        r#"{"body":"x","typo":1,"order_key":"own"}"#,
        r#"{"body":"x","order_key":"own"}"#,
        r#"{"body":"before"}"#,
        r#"{"body":"#,
        r#"{"body":"after"}"#,
    ];
    let send = site.rktmq("send --topic orders --input jsonl --order-key one");
    let ended = send.feed(rows.join("\n")).exits(1);
    ended.says(&format!("line 2: not stored: {HELD_BACK}")).says("line 5: not stored: an earlier");
    assert_eq!(site.bodies(), ["before"]);
}

#[test]
fn many_failed_keys_stop_only_their_own_rows() {
    let site = Site::new();
    let mut rows: String =
        (0..10_001).map(|key| format!("{{\"order_key\":\"{key}\"}}\n")).collect();
    rows += "{\"body\":\"x\",\"order_key\":\"10000\"}\n{\"body\":\"free\",\"order_key\":\"new\"}\n";
    let ended = site.rktmq(&format!("{SEND} --input jsonl")).feed(rows).exits(1);
    assert!(ended.column("error")[10_001].starts_with(HELD_BACK));
    assert_eq!(site.bodies(), ["free"]);
}

#[test]
fn no_line_is_stored_after_a_refused_line_of_its_key() {
    for refused in [300, 5000, 19_000] {
        let site = Site::new();
        site.broker(0).script_sends(|request| {
            let is_refused = request.body.windows(6).any(|text| text == b"poison");
            is_refused.then(|| Fault::error(ResponseCode::NO_PERMISSION, "no"))
        });
        let line = |n| if n == refused { "poison\n".into() } else { format!("{n}\n") };
        let lines: String = (0..20_000).map(line).collect();
        let ended = site.rktmq(&format!("{SEND} --order-key one")).feed(lines).exits(1);
        // The whole request is refused, so some lines before the bad one fail with it.
        let (stored, statuses) = (site.bodies(), ended.column("status"));
        assert!(stored.len() <= refused, "{} lines after the gap", stored.len() - refused);
        assert!(stored.iter().map(|body| body.parse::<usize>().unwrap()).eq(0..stored.len()));
        assert!(statuses[..stored.len()].iter().all(|status| status == "stored"));
        assert!(statuses[stored.len()..].iter().all(|status| status == "not_stored"));
        assert_eq!(statuses.len(), 20_000);
    }
}
