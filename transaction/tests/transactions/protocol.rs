//! Beginning and ending transactions.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures_util::future::try_join_all;
use rktmq_testkit::{Fault, RequestCode, ResponseCode};
use rktmq_transaction::TransactionState::{Commit, Rollback, Unknown};
use rktmq_transaction::protocol::sys_flag;
use rktmq_transaction::{Address, Stream, Transport, async_trait};
use rktmq_transaction::{Client, DelayLevel, ErrorKind, Interceptor, Message, Outcome, Producer};
use rktmq_transaction::{Refusal, Settlement, TransactionProducer, TransactionState};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn only_a_commit_delivers() -> Result<()> {
    let cluster = cluster(|same| same).await?;
    let producer = answering(&cluster, Unknown).await?;
    let paid = producer.begin(order("paid")).await?;
    let declined = producer.begin(order("declined")).await?;
    drop(producer.begin(order("dropped")).await?);
    assert!(bodies(&cluster).is_empty());

    let id = paid.id().clone();
    assert_eq!(paid.commit().await?, Settlement::Confirmed);
    assert_eq!(declined.rollback().await?, Settlement::Confirmed);
    assert_eq!(bodies(&cluster), ["paid"]);
    assert_eq!(cluster.messages(TOPIC)[0].id(), id.as_str());
    assert_eq!(ends(&cluster.broker(0)).len(), 2);
    assert_eq!(cluster.half_messages()[0].body, "dropped");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn run_reports_the_local_step() -> Result<()> {
    let cluster = cluster(|same| same).await?;
    let producer = answering(&cluster, Unknown).await?;
    let cases = [
        (Ok((Commit, 1)), Commit, Settlement::Confirmed),
        (Ok((Rollback, 2)), Rollback, Settlement::Confirmed),
        (Ok((Unknown, 3)), Unknown, Settlement::LeftToCheck),
        (Err("disk\nfull"), Unknown, Settlement::LeftToCheck),
    ];
    for (local, state, settlement) in cases {
        let done = producer.run(order("paid"), async |_| local).await?;
        assert_eq!((done.state, done.local), (state, local.map(|(_, value)| value)));
        assert_eq!(done.settlement?, settlement);
    }
    until("four ends", async || ends(&cluster.broker(0)).len() == 4).await;
    assert_eq!(remarks(&cluster.broker(0)), ["", "", "", "disk full"]);
    assert_eq!((bodies(&cluster).len(), cluster.half_messages().len()), (1, 2));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_local_step_needs_a_safely_stored_half() -> Result<()> {
    use ResponseCode as Code;
    let cluster = cluster(|same| same).await?;
    let producer = answering(&cluster, Unknown).await?;
    let weak = [Code::FLUSH_DISK_TIMEOUT, Code::SLAVE_NOT_AVAILABLE, Code::FLUSH_SLAVE_TIMEOUT];
    let weak = weak.map(|code| (Fault::error(code, "").after_storing(), Outcome::MaybeStored));
    let refusal = (Fault::error(Code::MESSAGE_ILLEGAL, ""), Outcome::NotStored);
    for (fault, outcome) in weak.into_iter().chain([refusal]) {
        cluster.broker(0).fail_sends([fault]);
        let never = async |_| -> Result<(TransactionState, ())> { panic!("the local step ran") };
        let error = producer.run(order("paid"), never).await.unwrap_err();
        assert_eq!(error.outcome(), outcome, "{error}");
        assert_eq!(error.into_message(), Some(order("paid")));
    }
    assert!(cluster.half_messages().is_empty() && bodies(&cluster).is_empty());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_commit_is_never_repeated() -> Result<()> {
    let cluster = cluster(|same| same).await?;
    let producer = answering(&cluster, Unknown).await?;
    for fault in [Fault::disconnect(), Fault::hang()] {
        cluster.broker(0).fail_requests(RequestCode::END_TRANSACTION, [fault.after_storing()]);
        assert!(producer.begin(order("paid")).await?.commit().await.unwrap_err().maybe_sent());
    }
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert_eq!((ends(&cluster.broker(0)).len(), bodies(&cluster).len()), (2, 2));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn bad_messages_are_refused_before_the_wire() -> Result<()> {
    let cluster = cluster(|same| same).await?;
    let producer = answering(&cluster, Unknown).await?;
    let _open = producer.begin(order("first").id("order-1")).await?;
    for (message, word) in [
        (order("x").delay_level(DelayLevel(1)), "delay"),
        (order("x").deliver_after(Duration::from_secs(1)), "timer"),
        (order("x").deliver_at(SystemTime::now()), "timer"),
        (order("x").order_key("order-1"), "order key"),
        (order("x").flag(7), "flag"),
        (order("x").id("order-1"), "in use"),
        (order(""), "empty"),
    ] {
        let error = producer.begin(message).await.unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::Invalid, Outcome::NotStored));
        assert!(error.to_string().contains(word), "{error}");
    }
    assert_eq!(cluster.broker(0).sends().len(), 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn building_fails_on_bad_settings_and_frees_the_group() -> Result<()> {
    let cluster = cluster(|same| same).await?;
    let client = client(&cluster).await?;
    let builder = || TransactionProducer::builder(&client, GROUP, async |_| Ok(Unknown));
    for (builder, kind) in [
        (builder().check_concurrency(0), ErrorKind::Invalid),
        (builder().check_backlog(usize::MAX), ErrorKind::Invalid),
        (builder().check_timeout(Duration::ZERO), ErrorKind::Invalid),
        (builder().producer(|plain| plain.max_bytes(0)), ErrorKind::Invalid),
        (builder().topics(["missing"]), ErrorKind::TopicNotFound),
    ] {
        assert_eq!(builder.build().await.unwrap_err().kind(), kind);
    }

    let plain = Producer::builder(&client, GROUP).build().await?;
    assert!(builder().build().await.unwrap_err().to_string().contains("its own group"));
    plain.close().await?;
    let _transactional = builder().build().await?;
    assert!(Producer::builder(&client, GROUP).build().await.is_err());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_interceptor_may_not_change_the_id() -> Result<()> {
    struct Rename;
    impl Interceptor for Rename {
        fn before_send(&self, message: &mut Message) -> Result<(), Refusal> {
            *message = message.clone().id("other");
            Ok(())
        }
    }
    let cluster = cluster(|same| same).await?;
    let builder =
        TransactionProducer::builder(&client(&cluster).await?, GROUP, async |_| Ok(Unknown));
    let producer = builder.producer(|plain| plain.interceptor(Rename)).build().await?;
    assert_eq!(producer.begin(order("paid")).await.unwrap_err().kind(), ErrorKind::Intercepted);
    assert_eq!(ends(&cluster.broker(0))[0].decision, sys_flag::ROLLBACK);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_proxy_confirms_nothing() -> Result<()> {
    let cluster = cluster(|builder| builder.proxy()).await?;
    let producer = answering(&cluster, Commit).await?;
    assert_eq!(producer.begin(order("paid")).await?.commit().await?, Settlement::LeftToCheck);
    assert!(bodies(&cluster).is_empty());
    check(&cluster).await;
    assert_eq!(bodies(&cluster), ["paid"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_broker_behind_another_address_is_no_proxy() -> Result<()> {
    let cluster = cluster(|same| same).await?;
    let (real, transport) = (cluster.broker(0).address(), cluster.transport());
    struct Tunnel<T>(T, Address);
    #[async_trait]
    impl<T: Transport> Transport for Tunnel<T> {
        async fn connect(&self, to: &Address) -> std::io::Result<Box<dyn Stream>> {
            self.0.connect(if to.host() == "tunnel" { &self.1 } else { to }).await
        }
    }
    cluster.broker(0).advertise("tunnel:1");
    let client = Client::builder(cluster.name_server()).transport(Tunnel(transport, real));
    let builder =
        TransactionProducer::builder(&client.connect().await?, GROUP, async |_| Ok(Unknown));
    let producer = builder.build().await?;
    for _ in 0..10 {
        assert_eq!(producer.begin(order("paid")).await?.commit().await?, Settlement::Confirmed);
    }
    assert!(cluster.broker(0).requests_of(RequestCode::GET_ROUTEINFO_BY_TOPIC).len() <= 2);
    assert_eq!(cluster.broker(0).sends().len(), 10);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_thousand_run_at_once() -> Result<()> {
    let cluster = cluster(|builder| builder.brokers(2)).await?;
    let producer = answering(&cluster, Unknown).await?;
    let all_running = &tokio::sync::Barrier::new(1000);
    let local = async |_| anyhow::Ok((Commit, all_running.wait().await));
    for done in try_join_all((0..1000).map(|_| producer.run(order("paid"), local))).await? {
        assert_eq!(done.settlement?, Settlement::Confirmed);
    }
    assert_eq!((bodies(&cluster).len(), cluster.half_messages().len()), (1000, 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn closing_or_dropping_leaves_the_group_but_spares_open_transactions() -> Result<()> {
    let cluster = cluster(|same| same).await?;
    let producer = answering(&cluster, Unknown).await?;
    let (client, open) = (producer.client().clone(), producer.begin(order("paid")).await?);
    producer.close().await;
    producer.close().await;
    assert!(cluster.broker(0).producer_groups().is_empty());
    assert_eq!(producer.begin(order("late")).await.unwrap_err().kind(), ErrorKind::Closed);
    open.commit().await?;
    assert_eq!(bodies(&cluster), ["paid"]);

    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let before = tasks();
    let builder = TransactionProducer::builder(&client, GROUP, async |_| Ok(Unknown));
    drop(builder.topics([TOPIC]).build().await?);
    until("leaving", async || cluster.broker(0).producer_groups().is_empty()).await;
    until("the tasks' end", async || tasks() <= before).await;
    Ok(())
}
