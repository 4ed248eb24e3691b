//! Apache's own producers send to `rktmq dev`.

use std::process::Command;

use xtask::Server;
use xtask::java::{Java, Outgoing};

use crate::support::{Running, dev};

/// Both peers send a small message, one that they compress, and a batch of two.
fn expect_messages(mut dev: Running) {
    for body in ["héllo", &"z".repeat(10_000), "first", "second"] {
        let row = dev.row();
        assert_eq!(row["body"], body);
        assert_eq!([&row["meta"]["topic"], &row["tag"], &row["keys"][0]], ["orders", "paid", "k1"]);
    }
}

#[test]
#[ignore = "needs Java and Maven"]
fn java_sends_to_dev() {
    let message = |body: &str| Outgoing {
        tag: Some("paid".into()),
        keys: vec!["k1".into()],
        ..Outgoing::new("orders", body)
    };
    for server in [Server::V4, Server::V5] {
        let (dev, address) = dev();
        let java = Java::new(server, address);
        java.send(&[message("héllo"), message(&"z".repeat(10_000))]).unwrap();
        java.send_batch(&[message("first"), message("second")]).unwrap();
        expect_messages(dev);
    }
}

#[test]
#[ignore = "needs Go"]
fn go_sends_to_dev() {
    let (dev, address) = dev();
    let module = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/go");
    let ran = Command::new("go").args(["run", ".", &address]).current_dir(module).output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    expect_messages(dev);
}
