//! The testkit's own switches, driven with bare frames.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rktmq_remoting::{ErrorKind, Handler, Pool};
use rktmq_testkit::protocol::consumer::pull_flag;
use rktmq_testkit::protocol::header::{
    CheckTransaction, EndTransaction, GetClusterInfo, GetRoute, PullMessage, SendResponse,
};
use rktmq_testkit::protocol::heartbeat::{Heartbeat, ProducerData};
use rktmq_testkit::protocol::route::TopicRoute;
use rktmq_testkit::protocol::{DelayLevel, Message, OffsetId, Prepared, Queue, Request};
use rktmq_testkit::protocol::{SendRequest, property, sys_flag};
use rktmq_testkit::{Builder, Cluster, Fault, Frame, RequestCode, ResponseCode};
use rktmq_testkit::{Server, Version};
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Inbox(Mutex<Vec<Frame>>);

impl Handler for Inbox {
    fn request(&self, request: rktmq_remoting::ServerRequest) {
        self.0.lock().unwrap().push(request.frame);
    }
}

struct Rig {
    cluster: Cluster,
    pool: Pool,
    inbox: Arc<Inbox>,
}

impl Rig {
    async fn start(builder: Builder) -> Self {
        let (cluster, inbox) = (builder.start().await.unwrap(), Arc::<Inbox>::default());
        let pool = Pool::new(Arc::new(cluster.transport()), inbox.clone(), 10 * SECOND);
        Self { cluster, pool, inbox }
    }

    async fn try_call(&self, server: &Server, frame: Frame) -> Result<Frame, ErrorKind> {
        let call = self.pool.call(&server.address(), frame, Instant::now() + 10 * SECOND);
        call.await.map_err(|error| error.kind())
    }

    async fn call(&self, server: &Server, request: &impl Request) -> Frame {
        self.try_call(server, Frame::request(request)).await.unwrap()
    }

    async fn route(&self) -> Option<TopicRoute> {
        let request = GetRoute { topic: "orders".into() };
        self.call(&self.cluster.name_servers()[0], &request).await.parse().ok()
    }

    /// Leaves a half message, and returns its commit.
    async fn begin(&self, server: &Server) -> EndTransaction {
        let producers = vec![ProducerData { group: "shop".into() }];
        self.call(server, &Heartbeat { producers, ..Heartbeat::default() }).await;
        let half = order("half").system_property(property::TRAN_MSG, "true");
        let half = half.system_property(property::PGROUP, "shop");
        let sent: SendResponse = self.call(server, &send([half])).await.parse().unwrap();
        EndTransaction {
            producer_group: "shop".into(),
            queue_offset: sent.queue_offset,
            commit_log_offset: sent.offset_ids.parse::<OffsetId>().unwrap().commit_log_offset,
            decision: sys_flag::COMMIT,
            message_id: "id".into(),
            transaction_id: sent.transaction_id,
            ..EndTransaction::default()
        }
    }

    fn bodies(&self) -> Vec<String> {
        let messages = self.cluster.messages("orders").into_iter();
        messages.map(|message| String::from_utf8(message.body.into()).unwrap()).collect()
    }
}

fn in_memory() -> Builder {
    Cluster::builder().in_memory()
}

fn order(body: &str) -> Message {
    Message::new("orders", body.to_owned())
}

fn send<const N: usize>(messages: [Message; N]) -> SendRequest<'static> {
    let messages = messages.map(|message| Prepared::new(message, "id".into()));
    let queue = Queue::new("broker-a", 0);
    Frame::request(&SendRequest::new("shop", &queue, 0, &messages).unwrap()).parse().unwrap()
}

fn pull(queue_offset: i64) -> PullMessage {
    PullMessage {
        consumer_group: "reader".into(),
        topic: "orders".into(),
        queue_offset,
        max_messages: 32,
        sys_flag: pull_flag::LONG_POLL | pull_flag::INLINE_FILTER,
        suspend_ms: 5000,
        ..PullMessage::default()
    }
}

#[tokio::test]
async fn a_broker_restarts_on_its_port_with_its_messages() {
    let rig = Rig::start(Cluster::builder()).await;
    let broker = rig.cluster.broker(0);
    rig.call(&broker, &send([order("kept")])).await;
    let route = rig.route().await.unwrap();
    assert_eq!(route.write_queues().unwrap().len(), 4, "only the broker that got it has the topic");

    broker.stop();
    assert_eq!(rig.route().await, None);
    rig.pool.disconnect(&broker.address());
    assert_eq!(rig.try_call(&broker, Frame::request(&pull(0))).await, Err(ErrorKind::Connect));

    broker.restart().unwrap();
    assert_eq!(rig.route().await, Some(route));
    assert_eq!(rig.call(&broker, &pull(0)).await.parse(), Ok(broker.messages("orders")));
    assert_eq!(rig.bodies(), ["kept"]);
}

#[tokio::test(start_paused = true)]
async fn a_restarted_name_server_is_empty_until_brokers_register() {
    let rig = Rig::start(in_memory().topic("orders", 4)).await;
    let name_server = &rig.cluster.name_servers()[0];
    name_server.restart().unwrap();
    assert_eq!(rig.route().await, None);
    sleep(31 * SECOND).await;
    assert_eq!(rig.route().await.unwrap().brokers.len(), 2);
    let info = rig.call(name_server, &GetClusterInfo {}).await.body;
    assert!(str::from_utf8(&info).unwrap().contains(r#""brokerAddrs":{0:"127."#));
}

#[tokio::test(start_paused = true)]
async fn faults_decide_what_is_stored_and_what_is_answered() {
    let rig = Rig::start(in_memory()).await;
    let broker = rig.cluster.broker(0);
    let flush = ResponseCode::FLUSH_DISK_TIMEOUT;
    for (fault, stored, answer) in [
        (Fault::busy(), 0, Ok(ResponseCode::SYSTEM_BUSY)),
        (Fault::error(flush, "").after_storing(), 1, Ok(flush)),
        (Fault::hang(), 0, Err(ErrorKind::Timeout)),
        (Fault::hang().after_storing(), 1, Err(ErrorKind::Timeout)),
        (Fault::disconnect(), 0, Err(ErrorKind::Closed)),
        (Fault::disconnect().after_storing(), 1, Err(ErrorKind::Closed)),
        (Fault::delay(11 * SECOND), 1, Err(ErrorKind::Timeout)),
        (Fault::reorder(SECOND), 1, Ok(ResponseCode::SUCCESS)),
    ] {
        let before = rig.bodies().len();
        broker.fail_sends([fault.clone()]);
        let got = rig.try_call(&broker, Frame::request(&send([order("x")]))).await;
        assert_eq!(got.map(|response| response.response_code()), answer, "{fault:?}");
        assert_eq!(rig.bodies().len() - before, stored, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_thawed_broker_stores_what_timed_out() {
    let rig = Rig::start(in_memory()).await;
    let broker = rig.cluster.broker(0);
    broker.freeze();
    let request = Frame::request(&send([order("late")]));
    assert_eq!(rig.try_call(&broker, request).await, Err(ErrorKind::Timeout));
    rig.pool.close().await;
    assert!(rig.bodies().is_empty());
    broker.thaw();
    assert_eq!(rig.cluster.follow().next().await.1.body, "late");
}

#[tokio::test(start_paused = true)]
async fn delays_wake_a_long_poll_and_timers_need_5x() {
    let rig = Rig::start(in_memory()).await;
    let broker = rig.cluster.broker(0);
    let start = Instant::now();
    rig.call(&broker, &send([order("level").delay_level(DelayLevel::SECONDS_1)])).await;
    rig.call(&broker, &send([order("5.x").deliver_after(60 * SECOND)])).await;
    assert_eq!(rig.call(&broker, &pull(0)).await.response_code(), ResponseCode::SUCCESS);
    assert_eq!(start.elapsed(), SECOND);
    broker.set_version(Version::V4_9_8);
    rig.call(&broker, &send([order("4.9").deliver_after(60 * SECOND)])).await;
    assert_eq!(rig.bodies(), ["level", "4.9"]);
    sleep(60 * SECOND).await;
    assert_eq!(rig.bodies(), ["level", "4.9", "5.x"]);
}

#[tokio::test(start_paused = true)]
async fn an_envelope_overrides_its_members_and_can_overflow_them() {
    let rig = Rig::start(in_memory()).await;
    let mut batch = send([order("a").tag("own"), order("b")]);
    batch.properties = Some("TAGS\u{1}shared\u{2}".into());
    rig.call(&rig.cluster.broker(0), &batch).await;
    assert_eq!(rig.cluster.messages("orders")[0].properties().tag(), Some("shared"));
    assert_eq!(rig.cluster.damaged_records(), 0);
    batch.properties = Some(format!("large\u{1}{}", "x".repeat(32_730)).into());
    assert_eq!(rig.call(&rig.cluster.broker(0), &batch).await.code, 0);
    assert_eq!(rig.cluster.damaged_records(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_commit_with_offsets_from_before_a_check_does_not_end_the_checks() {
    let rig = Rig::start(in_memory().max_checks(2)).await;
    let broker = rig.cluster.broker(0);
    let commit = rig.begin(&broker).await;
    assert_eq!(rig.cluster.check_transactions(), 1);
    rig.call(&broker, &commit).await;
    rig.call(&broker, &commit).await;
    assert_eq!(rig.bodies(), ["half", "half"]);
    let check: CheckTransaction = rig.inbox.0.lock().unwrap()[0].parse().unwrap();
    assert_ne!(check.commit_log_offset, commit.commit_log_offset);
    assert_eq!([1, 0], [rig.cluster.check_transactions(), rig.cluster.check_transactions()]);
    assert_eq!(rig.cluster.discarded_messages()[0].topic, "orders");
}

#[tokio::test(start_paused = true)]
async fn the_proxy_checks_types_and_drops_an_end_until_it_has_relayed_a_check() {
    let rig = Rig::start(in_memory().proxy()).await;
    let proxy = rig.cluster.proxy().unwrap();
    rig.cluster.create_typed_topic("orders", 1, "TRANSACTION");
    let refusal = rig.call(&proxy, &send([order("plain")])).await;
    assert!(refusal.remark.ends_with("is TRANSACTION, but actual type is NORMAL"));
    assert_eq!(rig.call(&proxy, &GetClusterInfo {}).await.code, 3);

    let commit = rig.begin(&proxy).await;
    assert_eq!(rig.call(&proxy, &commit).await.code, 0);
    assert!(rig.bodies().is_empty());
    assert_eq!(rig.cluster.check_transactions(), 1);
    rig.call(&proxy, &commit).await;
    assert_eq!(rig.bodies(), ["half"]);
    assert!(rig.cluster.half_messages().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_signature_from_the_java_client_is_accepted_until_a_field_changes() {
    let rig = Rig::start(in_memory().account("labAccessKey", "labSecretKey123")).await;
    let mut request = Frame { body: "signed 签名".into(), ..Frame::new(RequestCode(310)) };
    let fields = "a=cap_acl_group,b=cap_acl,c=TBW102,d=4,e=0,f=0,g=1798722386592,h=0,j=0,k=false,\
        i=KEYS\u{1}k1\u{2}UNIQ_KEY\u{1}FD0000000000000000000000000000024DDA30946E099D4ECAA00012\
        \u{2}WAIT\u{1}true\u{2}TAGS\u{1}TagA,m=false,n=x-acl,SecurityToken=labToken,\
        Signature=2TD2OX4/KCqd0+nH6kjwy3BXEKc=,AccessKey=labAccessKey";
    for (name, value) in fields.split(',').filter_map(|field| field.split_once('=')) {
        request.fields.set(name, value);
    }
    assert_eq!(rig.try_call(&rig.cluster.broker(0), request.clone()).await.unwrap().code, 0);
    request.fields.set("e", "1");
    assert_eq!(rig.try_call(&rig.cluster.broker(0), request).await.unwrap().code, 16);
}

#[tokio::test(start_paused = true)]
async fn retention_drops_the_oldest_messages() {
    let rig = Rig::start(in_memory().retention(1000)).await;
    let broker = rig.cluster.broker(0);
    for number in 0..100 {
        rig.call(&broker, &send([order(&number.to_string())])).await;
    }
    assert_eq!(rig.bodies(), ["93", "94", "95", "96", "97", "98", "99"]);
    let moved = rig.call(&broker, &pull(0)).await;
    assert_eq!((moved.code, moved.fields.get("nextBeginOffset")), (21, Some("93")));
    assert!(broker.requests().is_empty());
}
