//! Runs `examples/order_service.rs`, which `cargo test --workspace` builds, and audits its effects.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::body::Bytes;
use reqwest::{Method, StatusCode};
use rktmq::sqlx::{self, PgPool};
use rktmq::{Client, Message, Producer, testkit};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};
use xtask::database::{Database, Instance};

const PATIENCE: Duration = Duration::from_secs(90);

struct Service {
    child: Child,
    url: String,
    _folder: Option<tempfile::TempDir>,
}

impl Service {
    async fn start(variables: &[(&str, &str)]) -> Result<Self> {
        let program = std::env::current_exe()?.with_file_name("../examples/order_service");
        let mut command = Command::new(&program);
        command.env_clear().envs(variables.iter().copied()).env("LISTEN_ADDR", "127.0.0.1:0");
        let child = command.env("NO_COLOR", "1").stdout(Stdio::piped()).kill_on_drop(true).spawn();
        let mut child = child.context("run this with `cargo test --workspace`")?;
        let mut log = BufReader::new(child.stdout.take().unwrap()).lines();
        let url = loop {
            let line = timeout(PATIENCE, log.next_line()).await??.context("the service ended")?;
            if let Some((_, url)) = line.split_once("listening on ") {
                break url.to_owned();
            }
        };
        tokio::spawn(async move {
            while let Ok(Some(line)) = log.next_line().await {
                println!("{line}");
            }
        });
        Ok(Self { child, url, _folder: None })
    }

    async fn on(cluster: &testkit::Cluster, more: &[(&str, &str)]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let url = format!("sqlite://{}/shop.db?mode=rwc", folder.path().display());
        let servers = [("DATABASE_URL", &*url), ("NAMESRV_ADDR", cluster.name_server())];
        Ok(Self { _folder: Some(folder), ..Self::start(&[&servers, more].concat()).await? })
    }

    async fn get(&self, path: &str) -> Result<String> {
        Ok(call(Method::GET, &format!("{}{path}", self.url)).await?.1)
    }

    async fn status(&self, method: Method, path: &str) -> Result<StatusCode> {
        Ok(call(method, &format!("{}{path}", self.url)).await?.0)
    }

    async fn stop(mut self) -> Result<()> {
        kill_process(Pid::from_raw(self.child.id().unwrap() as i32).unwrap(), Signal::TERM)?;
        let status = timeout(PATIENCE, self.child.wait()).await??;
        ensure!(status.success(), "the service ended with {status}");
        Ok(())
    }
}

async fn call(method: Method, url: &str) -> Result<(StatusCode, String)> {
    let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build()?;
    let response = client.request(method, url).send().await?;
    Ok((response.status(), response.text().await?))
}

async fn until(what: &str, mut is_done: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let waiting = async {
        while !is_done().await? {
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    };
    timeout(PATIENCE, waiting).await.with_context(|| format!("waited in vain for {what}"))?
}

#[tokio::test]
async fn with_no_set_up_it_ships_a_paid_order_and_closes_an_unpaid_one() -> Result<()> {
    let service = Service::start(&[("TIME_TO_PAY", "5s")]).await?;
    assert_eq!(service.status(Method::PUT, "/orders/1").await?, StatusCode::CREATED);
    assert_eq!(service.status(Method::POST, "/orders/1/payment").await?, StatusCode::OK);
    assert_eq!(service.status(Method::PUT, "/orders/1").await?, StatusCode::OK);
    assert_eq!(service.status(Method::PUT, "/orders/2").await?, StatusCode::CREATED);
    until("the timer", async || Ok(service.get("/orders/2").await? == "closed")).await?;
    until("the shipment", async || Ok(service.get("/orders/1").await? == "shipped")).await?;
    assert_eq!(service.status(Method::POST, "/orders/2/payment").await?, StatusCode::CONFLICT);
    assert_eq!(service.status(Method::POST, "/orders/1/payment").await?, StatusCode::OK);
    assert_eq!(service.status(Method::POST, "/orders/3/payment").await?, StatusCode::NOT_FOUND);
    assert_eq!(service.status(Method::GET, "/orders/3").await?, StatusCode::NOT_FOUND);
    assert_eq!(service.status(Method::PUT, "/orders/x").await?, StatusCode::BAD_REQUEST);
    assert_eq!(service.get("/ready").await?, "ready");

    let rules = include_str!("../../../examples/prometheus/alerts.yml");
    let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    let names: BTreeSet<&str> = words.filter(|word| word.starts_with("rktmq_")).collect();
    assert!(names.len() >= 8, "{names:?}");
    for name in names {
        let series = format!("\n{name}{{");
        until(name, async || Ok(service.get("/metrics").await?.contains(&series))).await?;
    }
    service.stop().await
}

#[tokio::test]
async fn it_takes_orders_while_brokers_are_down_and_says_so() -> Result<()> {
    let cluster = testkit::Cluster::builder().brokers(1).start().await?;
    let service = Service::on(&cluster, &[]).await?;
    cluster.broker(0).stop();
    until("the complaint", async || Ok(service.get("/ready").await?.contains("worker"))).await?;
    assert_eq!(service.status(Method::GET, "/ready").await?, StatusCode::OK);
    assert_eq!(service.status(Method::PUT, "/orders/1").await?, StatusCode::CREATED);
    assert_eq!(service.status(Method::POST, "/orders/1/payment").await?, StatusCode::OK);
    assert_eq!(service.get("/orders/1").await?, "paid");
    cluster.broker(0).restart()?;
    until("the shipment", async || Ok(service.get("/orders/1").await? == "shipped")).await?;
    service.stop().await
}

#[tokio::test]
async fn it_starts_beside_a_broker_that_hangs() -> Result<()> {
    let cluster = testkit::Cluster::builder().topic("order-events", 4).start().await?;
    cluster.broker(1).freeze();
    let service = Service::on(&cluster, &[]).await?;
    assert_eq!(service.status(Method::PUT, "/orders/1").await?, StatusCode::CREATED);
    until("the complaint", async || Ok(service.get("/ready").await?.contains("worker"))).await
}

#[tokio::test]
async fn it_joins_no_real_server_to_a_throwaway_one() -> Result<()> {
    let cluster = testkit::Cluster::start().await?;
    for variable in [("NAMESRV_ADDR", cluster.name_server()), ("DATABASE_URL", "sqlite::memory:")] {
        let error = Service::start(&[variable]).await.err().context("it started")?;
        assert_eq!(error.to_string(), "the service ended");
    }
    Ok(())
}

#[tokio::test]
async fn one_trace_runs_from_the_payment_to_the_shipment_and_is_exported() -> Result<()> {
    let exported = Arc::new(Mutex::new(Vec::new()));
    let sink = exported.clone();
    let collect = async move |spans: Bytes| sink.lock().unwrap().extend(spans);
    let collector = axum::Router::new().route("/v1/traces", axum::routing::post(collect));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let endpoint = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, collector).into_future());

    let cluster = testkit::Cluster::start().await?;
    let variables = [("OTEL_EXPORTER_OTLP_ENDPOINT", &*endpoint), ("RUST_LOG", "order_service")];
    let service = Service::on(&cluster, &variables).await?;
    service.status(Method::PUT, "/orders/1").await?;
    service.status(Method::POST, "/orders/1/payment").await?;
    until("three events", async || Ok(cluster.messages("order-events").len() == 3)).await?;
    service.stop().await?;

    let events = cluster.messages("order-events");
    let traces: Vec<&str> =
        events.iter().map(|event| &event.property("traceparent").unwrap()[3..35]).collect();
    assert_ne!(traces[0], traces[1]);
    assert_eq!(traces[1], traces[2]);
    let payment = u128::from_str_radix(traces[1], 16)?.to_be_bytes();
    let spans = exported.lock().unwrap().windows(16).filter(|bytes| *bytes == payment).count();
    assert!(spans >= 3, "{spans} spans");
    Ok(())
}

/// Repeats a request at each running process in turn, as a load balancer and a client would.
async fn insist(urls: &Mutex<Vec<String>>, method: Method, path: &str) -> Result<()> {
    let mut turn = path.len() + path.bytes().map(usize::from).sum::<usize>();
    until(path, async || {
        turn += 1;
        let urls = urls.lock().unwrap().clone();
        let answer = call(method.clone(), &format!("{}{path}", urls[turn % urls.len()])).await;
        Ok(answer.is_ok_and(|(status, _)| !status.is_server_error()))
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java, Maven and PostgreSQL"]
async fn each_effect_happens_once_through_a_rolling_restart_on_real_servers() -> Result<()> {
    let database = Instance::start(Database::Postgres)?;
    let cluster = xtask::Cluster::start(xtask::Options::new(xtask::Server::V5))?;
    let pool = PgPool::connect(&database.url).await?;
    let name_server = cluster.name_server();
    let variables =
        [("NAMESRV_ADDR", &*name_server), ("DATABASE_URL", &database.url), ("TIME_TO_PAY", "3s")];
    let (first, second) = tokio::try_join!(Service::start(&variables), Service::start(&variables))?;
    let mut services = vec![first, second];
    let urls = Mutex::new(Vec::from_iter(services.iter().map(|it| it.url.clone())));
    let count = async |query: &'static str| -> Result<i64> {
        Ok(sqlx::query_scalar(query).fetch_one(&pool).await?)
    };

    let mut orders = 0;
    let customers = async {
        loop {
            insist(&urls, Method::PUT, &format!("/orders/{orders}")).await?;
            if orders % 4 != 0 {
                insist(&urls, Method::POST, &format!("/orders/{orders}/payment")).await?;
            }
            orders += 1;
            sleep(Duration::from_millis(10)).await;
        }
    };
    let deploy = async {
        // Each process is replaced, and then the database drops every connection.
        for step in 0..4 {
            let shipped = count("SELECT COUNT(*) FROM shipments").await?;
            let goes_on =
                async || Ok(count("SELECT COUNT(*) FROM shipments").await? > shipped + 50);
            until("more shipments", goes_on).await?;
            if step < 2 {
                services.push(Service::start(&variables).await?);
                *urls.lock().unwrap() = services[1..].iter().map(|it| it.url.clone()).collect();
                services.remove(0).stop().await?;
            } else if step == 2 {
                let cut = "SELECT COUNT(pg_terminate_backend(pid)) FROM pg_stat_activity \
                           WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
                assert!(count(cut).await? >= 4);
            }
        }
        anyhow::Ok(())
    };
    tokio::select! {
        result = customers => return result,
        result = deploy => result?,
    }

    // A duplicate and a malformed event, from outside.
    let client = Client::connect(&name_server).await?;
    let producer = Producer::builder(&client, "audit").build().await?;
    let order = count("SELECT MIN(order_id) FROM shipments").await?;
    let found = client.find_by_key("order-events", &order.to_string()).await?.complete()?;
    let paid = found.iter().find(|it| it.tag() == Some("paid")).context("no event")?;
    producer.send(paid.to_message().id(paid.id()).order_key(order)).await?;
    producer.send(Message::new("order-events", "nonsense").tag("paid").order_key(order)).await?;
    until("the dead letter", async || {
        Ok(events(&client, "%DLQ%order-service").await.is_ok_and(|it| !it.is_empty()))
    })
    .await?;
    let open = "SELECT COUNT(*) FROM orders WHERE state IN ('unpaid', 'paid')";
    until("the last orders", async || Ok(count(open).await? == 0)).await?;
    let unsent = "SELECT COUNT(*) FROM rktmq_outbox WHERE state NOT IN ('sent', 'cancelled')";
    until("the last events", async || Ok(count(unsent).await? == 0)).await?;
    for service in services {
        service.stop().await?;
    }

    let rows: Vec<(i64, String, i64)> = sqlx::query_as(
        "SELECT id, state, (SELECT COUNT(*) FROM shipments WHERE order_id = id) FROM orders",
    )
    .fetch_all(&pool)
    .await?;
    let mut published = events(&client, "order-events").await?;
    let mut closed = 0;
    assert!(rows.len() >= orders && orders > 200, "{} of {orders}", rows.len());
    for (id, state, shipments) in rows {
        let mut tags = published.remove(&id.to_string()).unwrap_or_default();
        if state == "shipped" {
            // A timer may fire as the payment commits, and then has no effect.
            tags.retain(|tag| tag != "overdue");
            assert_eq!((shipments, tags.join(" ")), (1, "created paid shipped".into()), "{id}");
        } else {
            assert_eq!((shipments, tags.join(" ")), (0, "created overdue closed".into()), "{id}");
            closed += 1;
        }
    }
    assert_eq!(Vec::from_iter(published.into_keys()), ["nonsense"]);
    assert!(closed >= orders / 4, "{closed} of {orders}");
    println!("{orders} orders, of which {closed} were closed");
    Ok(())
}

/// The tags for each body, in the order of the messages' first copies.
async fn events(client: &Client, topic: &str) -> Result<BTreeMap<String, Vec<String>>> {
    let mut scan = client.scan(topic).start().await?;
    let mut ids = BTreeSet::new();
    let mut tags = BTreeMap::<String, Vec<String>>::new();
    while let Some(event) = scan.next().await.transpose()? {
        if ids.insert(event.id().to_owned()) {
            tags.entry(event.text()?.into()).or_default().extend(event.tag().map(String::from));
        }
    }
    Ok(tags)
}
