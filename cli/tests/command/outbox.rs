//! `rktmq outbox`.

use std::io::Write;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use rktmq_testkit::{Fault, ResponseCode};
use rktmq_transaction::sqlx::{self, AssertSqlSafe, SqlitePool};
use rktmq_transaction::{Message, Outbox};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use xtask::database::{Database, Instance};
use xtask::{Cluster, Options, Server};

use crate::support::{Rktmq, Site, rktmq, until};

/// An outbox in SQLite, whose tables come from `rktmq outbox schema`.
struct Shop {
    site: Site,
    url: String,
    _folder: TempDir,
}

impl Shop {
    fn with(messages: Vec<Message>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let url = format!("sqlite://{}/shop.db", folder.path().display());
        let schema = rktmq("outbox schema --database sqlite").run().exits(0).stdout;
        Runtime::new().unwrap().block_on(async {
            let pool = SqlitePool::connect(&format!("{url}?mode=rwc")).await.unwrap();
            sqlx::raw_sql(AssertSqlSafe(schema)).execute(&pool).await.unwrap();
            let mut sql = pool.begin().await.unwrap();
            Outbox::new(&pool).add_all(&mut sql, messages).await.unwrap();
            sql.commit().await.unwrap();
            pool.close().await;
        });
        Self { site: Site::new(), url, _folder: folder }
    }

    fn outbox(&self, words: &str) -> Rktmq {
        self.site.rktmq(&format!("outbox {words}")).env("DATABASE_URL", &self.url)
    }

    fn status(&self, field: &str) -> String {
        self.outbox("status --output json").run().exits(0).column(field).remove(0)
    }
}

#[test]
fn an_operator_finds_a_stuck_key_discards_it_and_sends_it_elsewhere() {
    let bad = Message::new("orders", &b"\xFFbad"[..]).tag("t").key("k").property("p", "é").flag(7);
    let follower = Message::new("orders", "follower").order_key(42).id("SECOND");
    let shop = Shop::with(vec![bad.order_key(42).id("FIRST"), follower]);
    assert_eq!([shop.status("messages"), shop.status("has_relay")], ["2", "false"]);
    let refusal = Fault::error(ResponseCode::MESSAGE_ILLEGAL, "no\x1b[2J");
    shop.site.broker(0).script_sends(move |_| Some(refusal.clone()));

    let relay = shop.outbox("relay").spawn();
    until(|| shop.status("failed") == "1");
    assert!(shop.outbox("status").run().says("outbox failed").stdout.contains("running"));
    let listed = shop.outbox("failed").run().exits(0).stdout;
    assert!(listed.contains("FIRST") && listed.contains("MESSAGE_ILLEGAL"), "{listed}");
    shop.outbox("retry --id FIRST").run().exits(0).says("1 messages");
    shop.outbox("retry --id SECOND").run().exits(1).says("no failed message has the id SECOND");
    shop.outbox("retry").run().exits(2);
    relay.signal(Signal::TERM);
    let log = relay.wait().exits(0).says("messages were refused").stderr;
    assert!(!log.contains('\x1b') && !listed.contains('\x1b'), "{log}");

    shop.outbox("discard --topic orders --dry-run").run().exits(0).says("would give up 2 ");
    shop.outbox("discard --topic orders").answer("n\n").exits(1);
    shop.outbox("discard --topic orders").stdout_to("/dev/full").run().exits(1).says("they stay");
    let dropped = shop.outbox("discard --topic orders").run().exits(0).says("2 messages were");
    let mut first = dropped.rows().remove(0);
    assert_eq!(first.as_object_mut().unwrap().remove("meta").unwrap()["topic"], "orders");
    let expected = json!({"id": "FIRST", "body_base64": "/2JhZA==", "tag": "t", "keys": ["k"],
        "properties": {"p": "é"}, "flag": 7, "order_key": 42});
    assert_eq!((first, shop.status("messages")), (expected, "0".into()));

    shop.site.broker(0).clear_faults();
    shop.site.rktmq("send --topic orders --input jsonl").feed(dropped.stdout).exits(0);
    let stored = shop.site.messages("orders");
    assert_eq!(Vec::from_iter(stored.iter().map(|message| message.id())), ["FIRST", "SECOND"]);
}

#[test]
fn a_missing_migration_is_named_and_can_be_printed() {
    let shop = Shop::with(Vec::new());
    shop.outbox("relay --table events").run().exits(1).says("rktmq outbox schema --from 1");
    let second = rktmq("outbox schema --from 2 --table events --database mysql").run().exits(0);
    assert!(second.stdout.contains("events_queues") && !second.stdout.contains("events_lease"));
    rktmq("outbox schema --from 3 --database mysql").run().exits(1).says("the last migration is 2");
}

#[test]
fn no_mistake_shows_the_password() {
    // Nothing listens on this port once it is dropped.
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    for (url, cause) in [
        (format!("postgres://shop:s3cret@127.0.0.1:{port}/shop"), "refused"),
        (format!("mysql://shop:s3cret@127.0.0.1:{port}/shop"), "refused"),
        (format!("postgres://127.0.0.1:{port}/shop?password=s3cret&pasword=s3cret"), "refused"),
        (format!("postgres://127.0.0.1:{port}/shop?sslmode=s3cret"), "not valid"),
        (format!("postgres://127.0.0.1:{port}/s3cret@127.0.0.1/shop"), "%2F"),
        (format!("postgres:///shop:s3cret@db/shop?host=127.0.0.1&port={port}"), "://"),
        (format!("mysql://shop:s3cret#@127.0.0.1:{port}/shop"), "%23"),
        (format!("jdbc:mysql://shop:s3cret@127.0.0.1:{port}/shop"), "must start with"),
        ("host=127.0.0.1 password=s3cret".into(), "must start with"),
    ] {
        for command in ["status", "relay --namesrv 127.0.0.1:1"] {
            let ended = rktmq(&format!("outbox {command}")).env("DATABASE_URL", &url).run();
            assert!(!ended.exits(1).says(cause).stderr.contains("s3cret"), "{url}");
        }
    }
    let url = "postgres://shop:s3cret@127.0.0.1/shop";
    let help = rktmq("outbox status --help").env("DATABASE_URL", url).run().exits(0);
    let misplaced = rktmq("outbox status").arg(url).run().exits(2).says("--database");
    assert!(!help.stdout.contains("s3cret") && !misplaced.stderr.contains("s3cret"));
}

/// Returns what it printed.
fn psql(database: &Instance, sql: &str) -> String {
    let mut psql = Command::new("psql");
    psql.args(["--no-psqlrc", "--quiet", "-At", "--set=ON_ERROR_STOP=1", &database.url]);
    let psql = psql.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut psql = psql.expect("psql (Debian: postgresql-client)");
    psql.stdin.take().unwrap().write_all(sql.as_bytes()).unwrap();
    let output = psql.wait_with_output().unwrap();
    assert!(output.status.success(), "{sql}");
    String::from_utf8(output.stdout).unwrap()
}

/// The `INSERT` is the manual's.
pub(crate) fn psql_needs_only_an_insert(server: Server) {
    let database = Instance::start(Database::Postgres).unwrap();
    let cluster = Cluster::start(Options::new(server).brokers(1)).unwrap();
    let run = |words: &str| {
        rktmq(words).env("NAMESRV_ADDR", cluster.name_server()).env("DATABASE_URL", &database.url)
    };
    run("topic create --topic orders").run().exits(0);
    until(|| run("outbox status").run().stderr.contains("does not exist"));
    psql(&database, &run("outbox schema").run().exits(0).stdout);
    let relay = run("outbox relay --verify-after 1s").spawn();

    let manual = include_str!("../../../docs/outbox.md");
    let insert = manual.split("```sql\n").nth(1).unwrap().split("```").next().unwrap();
    let malformed = insert.replace("'text'", "'uuid'").replace("order-42", "order-43");
    psql(&database, &format!("{malformed} BEGIN; {insert} ROLLBACK; {insert}"));
    let read = || run("read --topic orders --output json").run().exits(0);
    until(|| !read().rows().is_empty());
    until(|| psql(&database, "SELECT state FROM rktmq_outbox") == "failed\n");

    let expected = json!({"body": "{\"id\": 42}", "order_key": "order-42", "tag": "paid"});
    assert_eq!(read().contents(), [expected.to_string()]);
    let failed = run("outbox failed").run().exits(0).stdout;
    assert!(failed.contains("key_type \"uuid\""), "{failed}");
    relay.signal(Signal::INT);
    relay.wait().exits(0).says("active");
}
