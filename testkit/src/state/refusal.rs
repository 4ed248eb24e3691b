//! The error with which a server answers a request.

use rktmq_protocol::{DecodeError, Encoding, Frame, ResponseCode};

pub(crate) struct Refusal(pub(crate) ResponseCode, pub(crate) String);

impl Refusal {
    pub(crate) fn new(code: ResponseCode, remark: impl Into<String>) -> Self {
        Self(code, remark.into())
    }

    pub(crate) fn system(remark: impl Into<String>) -> Self {
        Self::new(ResponseCode::SYSTEM_ERROR, remark)
    }

    pub(crate) fn unsupported(request: &Frame) -> Self {
        let remark = format!(" request type {} not supported", request.code);
        Self(ResponseCode::REQUEST_CODE_NOT_SUPPORTED, remark)
    }

    pub(crate) fn answering(self, request: &Frame) -> Frame {
        let mut response = Frame { remark: self.1, ..request.response(self.0, &()) };
        // On 4.9 these do not pass the code that mirrors the request's encoding.
        if matches!(self.0, ResponseCode::SYSTEM_BUSY | ResponseCode::REQUEST_CODE_NOT_SUPPORTED) {
            response.encoding = Encoding::Json;
        }
        response
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        Self::system(error.to_string())
    }
}

pub(crate) fn no_such_topic(topic: &str) -> Refusal {
    let remark = format!("topic[{topic}] not exist, apply first please!");
    Refusal(ResponseCode::TOPIC_NOT_EXIST, remark)
}
