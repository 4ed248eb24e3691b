//! Signature checks.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use rktmq_protocol::{Frame, ResponseCode};

use crate::state::{Refusal, Role, World};

impl World {
    pub(crate) fn authenticate(&self, node: usize, request: &Frame) -> Result<(), Refusal> {
        let (node, accounts) = (&self.nodes[node], &self.settings.accounts);
        if accounts.is_empty() {
            return Ok(());
        }
        let key = request.fields.get("AccessKey").unwrap_or("");
        let (on_4x, on_5x) = match accounts.get(key) {
            Some(secret) if is_signed(request, secret, node.is_5x()) => return Ok(()),
            Some(_) => (
                format!("Check signature failed for accessKey={key}"),
                "check signature failed.".into(),
            ),
            None if key.is_empty() => {
                ("No accessKey is configured".into(), "username cannot be null.".into())
            }
            None => (format!("No acl config for {key}"), format!("User:{key} is not found.")),
        };
        Err(match node.role {
            Role::Proxy => Refusal::system(on_5x),
            _ if node.is_5x() => Refusal(ResponseCode::NO_PERMISSION, on_5x),
            _ => Refusal::system(format!("org.apache.rocketmq.acl.common.AclException: {on_4x}")),
        })
    }
}

fn is_signed(request: &Frame, secret: &str, is_5x: bool) -> bool {
    let is_covered = |name| name != "Signature" && (is_5x || name != "_UNIQUE_KEY_QUERY");
    let mut fields: Vec<_> = request.fields.iter().filter(|field| is_covered(field.0)).collect();
    fields.sort_unstable();
    let mut mac = Hmac::<sha1::Sha1>::new_from_slice(secret.as_bytes()).expect("any key fits");
    fields.iter().for_each(|field| mac.update(field.1.as_bytes()));
    mac.update(&request.body);
    request.fields.get("Signature") == Some(&STANDARD.encode(mac.finalize().into_bytes()))
}
