//! ACL accounts and their signatures, which are the same for ACL 1.0 and 2.0.

use std::fmt;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use rktmq_protocol::{BodySink, Encode, Frame, InvalidInput};
use sha1::Sha1;

/// An ACL account. `Debug` shows the access key only.
#[derive(Clone)]
pub struct Credentials {
    access_key: String,
    security_token: String,
    /// Already keyed with the secret, which would otherwise be hashed for every request.
    /// `None` if the secret is empty.
    mac: Option<Hmac<Sha1>>,
}

impl Credentials {
    /// An access key and its secret; in ACL 2.0, a user name and a password.
    pub fn new(access_key: impl Into<String>, secret_key: impl Into<String>) -> Self {
        let secret_key: String = secret_key.into();
        let mac = Hmac::new_from_slice(secret_key.as_bytes()).ok();
        let mac = mac.filter(|_| !secret_key.is_empty());
        Self { access_key: access_key.into(), security_token: String::new(), mac }
    }

    /// Adds the token that comes with temporary credentials.
    pub fn security_token(self, token: impl Into<String>) -> Self {
        Self { security_token: token.into(), ..self }
    }

    /// Signs a frame's fields and body. Any later change to them breaks the signature.
    pub fn sign(&self, frame: &mut Frame) {
        frame.fields.set("AccessKey", &self.access_key);
        frame.fields.set("SecurityToken", &self.security_token);
        frame.fields.set(SIGNATURE, "");
        let signature = self.signature(frame);
        frame.fields.set(SIGNATURE, signature.as_str());
    }

    /// The fields that name the account. The signature covers them.
    pub(crate) fn visit_fields(&self, visit: &mut impl FnMut(&str, &str)) {
        visit("AccessKey", &self.access_key);
        if !self.security_token.is_empty() {
            visit("SecurityToken", &self.security_token);
        }
    }

    /// HMAC-SHA1 over the values of the fields, in the order of their names, and then the body.
    pub(crate) fn signature(&self, frame: &impl Encode) -> Signature {
        let mut text: Vec<u8> = Vec::with_capacity(512);
        let mut fields: Vec<(Range<usize>, Range<usize>)> = Vec::with_capacity(20);
        frame.visit_fields(&mut |name, value| {
            let (start, middle) = (text.len(), text.len() + name.len());
            text.extend_from_slice(name.as_bytes());
            text.extend_from_slice(value.as_bytes());
            fields.push((start..middle, middle..text.len()));
        });
        fields.sort_unstable_by_key(|(name, _)| &text[name.clone()]);
        let mut signature = Signature([b'='; 28]);
        if let Some(mut mac) = self.mac.clone().map(BodyMac) {
            for (_, value) in fields {
                mac.put_slice(&text[value]);
            }
            frame.write_body(&mut mac);
            let encoded = STANDARD.encode_slice(mac.0.finalize().into_bytes(), &mut signature.0);
            encoded.expect("20 bytes take 28 in base64");
        }
        signature
    }

    pub(crate) fn validate(&self) -> Result<(), InvalidInput> {
        if self.access_key.is_empty() {
            return Err(InvalidInput::new("access key", "it is empty"));
        }
        if self.mac.is_none() {
            return Err(InvalidInput::new("secret key", "it is empty"));
        }
        Ok(())
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("access_key", &self.access_key).finish_non_exhaustive()
    }
}

/// The name of the field that holds a [`Signature`].
pub(crate) const SIGNATURE: &str = "Signature";

/// A signature, in base64.
pub(crate) struct Signature([u8; 28]);

impl Signature {
    pub(crate) fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("base64 is UTF-8")
    }
}

struct BodyMac(Hmac<Sha1>);

impl BodySink for BodyMac {
    fn put_slice(&mut self, piece: &[u8]) {
        self.0.update(piece);
    }
}
