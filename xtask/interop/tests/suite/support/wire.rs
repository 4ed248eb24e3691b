//! A bare connection, for asking a server what no client would.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use rktmq_producer::protocol::bytes::BytesMut;
use rktmq_producer::protocol::{Frame, Request, RequestCode, ResponseCode};
use rktmq_producer::{Address, Stream, Tcp, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::PATIENCE;

/// It makes one request at a time, without keys or TLS.
pub(crate) struct Wire {
    stream: Box<dyn Stream>,
    input: BytesMut,
    /// The server's own requests that came while an answer was awaited.
    requests: VecDeque<Frame>,
}

impl Wire {
    pub(crate) async fn to(address: &Address) -> Result<Self> {
        let stream = Tcp.connect(address).await?;
        Ok(Self { stream, input: BytesMut::new(), requests: VecDeque::new() })
    }

    pub(crate) async fn write(&mut self, frame: &Frame) -> Result<()> {
        let mut output = BytesMut::new();
        frame.encode(&mut output)?;
        Ok(self.stream.write_all(&output).await?)
    }

    /// The answer, whatever its code. A busy broker has done nothing, and is asked again.
    pub(crate) async fn call(&mut self, request: &impl Request) -> Result<Frame> {
        let (request, began) = (Frame::request(request), Instant::now());
        self.write(&request).await?;
        loop {
            let frame = self.read().await?;
            if !frame.is_response() {
                self.requests.push_back(frame);
            } else if frame.response_code() == ResponseCode::SYSTEM_BUSY
                && began.elapsed() < PATIENCE
            {
                self.write(&request).await?;
            } else {
                return Ok(frame);
            }
        }
    }

    /// The answer, which must be a success.
    pub(crate) async fn ask<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        let answer = self.call(request).await?;
        ensure!(answer.response_code() == ResponseCode::SUCCESS, "{}: {answer:?}", request.code());
        Ok(answer.parse()?)
    }

    /// The server's next request with this code. Others are skipped.
    pub(crate) async fn incoming(&mut self, code: RequestCode) -> Result<Frame> {
        loop {
            let frame = match self.requests.pop_front() {
                Some(frame) => frame,
                None => self.read().await?,
            };
            if frame.request_code() == code {
                return Ok(frame);
            }
        }
    }

    /// Takes the requests that have come from the server so far.
    pub(crate) fn take_requests(&mut self) -> Vec<Frame> {
        self.requests.drain(..).collect()
    }

    async fn read(&mut self) -> Result<Frame> {
        loop {
            if let Some(frame) = Frame::decode(&mut self.input)? {
                return Ok(frame);
            }
            let read = timeout(PATIENCE, self.stream.read_buf(&mut self.input)).await;
            ensure!(read.context("the server is silent")?? > 0, "the server closed the connection");
        }
    }
}
