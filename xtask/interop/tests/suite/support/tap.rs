//! A transport that shows what a client wrote.

use std::io;
use std::sync::{Arc, Mutex};

use rktmq_producer::protocol::batch::{self, Member};
use rktmq_producer::protocol::bytes::{Bytes, BytesMut};
use rktmq_producer::protocol::{Frame, RequestCode, SendRequest};
use rktmq_producer::{Address, Properties, Receipt, Stream, Transport, async_trait};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[derive(Clone)]
pub(crate) struct Tap {
    inner: Arc<dyn Transport>,
    written: Arc<Mutex<Vec<Frame>>>,
}

impl Tap {
    pub(super) fn new(inner: Arc<dyn Transport>) -> Self {
        Self { inner, written: Arc::default() }
    }

    /// Every frame so far.
    pub(crate) fn frames(&self) -> Vec<Frame> {
        self.written.lock().unwrap().clone()
    }

    /// The requests that carried messages.
    pub(crate) fn sends(&self) -> Vec<Frame> {
        use RequestCode as Code;
        let codes = [Code::SEND_MESSAGE, Code::SEND_MESSAGE_V2, Code::SEND_BATCH_MESSAGE];
        let is_send = |frame: &Frame| !frame.is_response() && codes.contains(&frame.request_code());
        self.frames().into_iter().filter(is_send).collect()
    }

    /// The ids of the messages in each batch.
    pub(crate) fn batches(&self) -> Vec<Vec<String>> {
        let requests = self.sends().into_iter().map(|frame| frame.parse::<SendRequest>().unwrap());
        let id = |member: Member| Properties::new(&member.properties).id().unwrap().to_owned();
        let ids = |body: &Bytes| batch::decode(body).unwrap().into_iter().map(id).collect();
        requests.filter(|request| request.batch).map(|request| ids(&request.body)).collect()
    }

    /// Whether this message travelled in a batch.
    pub(crate) fn batched(&self, receipt: &Receipt) -> bool {
        self.batches().iter().flatten().any(|id| id == receipt.id().as_str())
    }
}

#[async_trait]
impl Transport for Tap {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        let (mut from_server, mut to_server) = tokio::io::split(self.inner.connect(address).await?);
        let (near, far) = tokio::io::duplex(64 << 10);
        let (mut from_client, mut to_client) = tokio::io::split(far);
        let written = self.written.clone();
        let up = async move {
            let (mut chunk, mut pending) = (vec![0; 64 << 10], BytesMut::new());
            while let count @ 1.. = from_client.read(&mut chunk).await? {
                pending.extend_from_slice(&chunk[..count]);
                while let Some(frame) = Frame::decode(&mut pending).map_err(io::Error::other)? {
                    written.lock().unwrap().push(frame);
                }
                to_server.write_all(&chunk[..count]).await?;
                to_server.flush().await?;
            }
            io::Result::Ok(())
        };
        tokio::spawn(async move {
            tokio::select! {
                _ = up => {}
                _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
            }
        });
        Ok(Box::new(near))
    }
}
