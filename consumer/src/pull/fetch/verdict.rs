//! What the answer to a pull means.

use bytes::Bytes;
use rktmq_client::link::{pull_header, reset_in};
use rktmq_client::{Address, Error};
use rktmq_protocol::consumer::pull_status::MESSAGE_WAS_REMOVING;
use rktmq_protocol::header::PullResponse;
use rktmq_protocol::{Frame, ResponseCode, Version};

/// The answer to a pull, if it tells about the queue.
pub(crate) struct Reply {
    pub(crate) verdict: Verdict,
    pub(crate) header: PullResponse,
    pub(crate) body: Bytes,
    pub(crate) is_5x: bool,
}

impl Reply {
    /// `asked` is the pull's offset.
    pub(crate) fn take(from: &Address, asked: i64, frame: &mut Frame) -> Result<Self, Error> {
        let header = pull_header(from, frame)?;
        Ok(Self {
            verdict: judge(frame.response_code(), &frame.remark, asked, &header),
            header,
            body: std::mem::take(&mut frame.body),
            is_5x: frame.version >= Version::V5_0_0,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The answer covers the offsets up to its next one, with or without messages.
    Advanced,
    /// There is nothing at this offset yet.
    Nothing,
    /// The messages up to the answer's next offset have been deleted.
    Expired,
    /// The offset is past the end of the queue, which is at this one.
    Truncated(i64),
    /// An operator has moved the group to this offset. A 5.x broker says so only once.
    Reset(i64),
}

fn judge(code: ResponseCode, remark: &str, asked: i64, header: &PullResponse) -> Verdict {
    let has_moved = code == ResponseCode::PULL_OFFSET_MOVED;
    if let Some(offset) = reset_in(code, remark, header) {
        Verdict::Reset(offset)
    } else if header.next_offset > asked {
        if has_moved || remark == MESSAGE_WAS_REMOVING {
            Verdict::Expired
        } else {
            Verdict::Advanced
        }
    } else if has_moved && header.max_offset < asked {
        // Old brokers suggest offset 0 here, which would replay the whole queue.
        Verdict::Truncated(header.max_offset)
    } else {
        Verdict::Nothing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at_100(code: i32, remark: &str, next_offset: i64, max_offset: i64) -> Verdict {
        let header = PullResponse { next_offset, max_offset, ..PullResponse::default() };
        judge(ResponseCode(code), remark, 100, &header)
    }

    #[test]
    fn answers_with_and_without_messages_move_on_at_the_brokers_offset() {
        assert_eq!(at_100(0, "FOUND", 132, 500), Verdict::Advanced);
        assert_eq!(at_100(20, "NO_MATCHED_MESSAGE", 900, 900), Verdict::Advanced);
        assert_eq!(at_100(19, "OFFSET_OVERFLOW_ONE", 100, 100), Verdict::Nothing);
    }

    #[test]
    fn a_slave_that_is_behind_moves_nothing() {
        assert_eq!(at_100(20, "OFFSET_OVERFLOW_BADLY", 100, 40), Verdict::Nothing);
        assert_eq!(at_100(20, "OFFSET_OVERFLOW_BADLY", 40, 40), Verdict::Nothing);
    }

    #[test]
    fn the_three_kinds_of_move_are_told_apart() {
        assert_eq!(at_100(21, "OFFSET_TOO_SMALL", 300, 500), Verdict::Expired);
        assert_eq!(at_100(20, "MESSAGE_WAS_REMOVING", 300, 500), Verdict::Expired);
        assert_eq!(at_100(21, "OFFSET_OVERFLOW_BADLY", 0, 70), Verdict::Truncated(70));
        assert_eq!(at_100(21, "OFFSET_RESET", 300, 500), Verdict::Reset(300));
    }
}
