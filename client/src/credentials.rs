//! ACL signing, which is the same for ACL 1.0 and 2.0.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use rktmq_protocol::{Frame, InvalidInput};
use sha1::Sha1;

/// An ACL account. `Debug` shows the access key only.
#[derive(Clone)]
pub struct Credentials {
    access_key: String,
    secret_key: String,
    security_token: String,
}

impl Credentials {
    /// An access key and its secret; in ACL 2.0, a user name and a password.
    pub fn new(access_key: impl Into<String>, secret_key: impl Into<String>) -> Self {
        let (access_key, secret_key) = (access_key.into(), secret_key.into());
        Self { access_key, secret_key, security_token: String::new() }
    }

    /// Adds the token that comes with temporary credentials.
    pub fn security_token(self, token: impl Into<String>) -> Self {
        Self { security_token: token.into(), ..self }
    }

    /// Signs a frame's fields and body. Any later change to them breaks the signature.
    pub fn sign(&self, frame: &mut Frame) {
        frame.fields.set("AccessKey", &self.access_key);
        frame.fields.set("SecurityToken", &self.security_token);
        frame.fields.set("Signature", "");
        let mut fields: Vec<(&str, &str)> = frame.fields.iter().collect();
        fields.sort_unstable();
        let mut mac = Hmac::<Sha1>::new_from_slice(self.secret_key.as_bytes())
            .expect("HMAC takes a key of any length");
        fields.iter().for_each(|(_, value)| mac.update(value.as_bytes()));
        mac.update(&frame.body);
        frame.fields.set("Signature", &STANDARD.encode(mac.finalize().into_bytes()));
    }

    pub(crate) fn check(&self) -> Result<(), InvalidInput> {
        match (self.access_key.is_empty(), self.secret_key.is_empty()) {
            (true, _) => Err(InvalidInput::new("access key", "it is empty")),
            (_, true) => Err(InvalidInput::new("secret key", "it is empty")),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("access_key", &self.access_key).finish_non_exhaustive()
    }
}
