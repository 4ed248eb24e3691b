//! ACL and TLS.

use std::fs::read;

use anyhow::Result;
use rktmq_producer::protocol::Encoding;
use rktmq_producer::{Client, Credentials, ErrorKind, Message, SendForm, Tcp, Tls, TlsBuilder};
use xtask::{ACCESS_KEY, CLUSTER_NAME, SECRET_KEY, Server};

use crate::support::{Site, noise, pipeline, refusal, stored, until};

conformance!(Locked [v4 v5 proxy] signed_requests_are_accepted, a_wrong_key_is_denied_at_once);
real_only!(Locked [v4 v5 proxy] credentials_rotate_between_accounts, tls_needs_a_client_certificate);
real_only!(Strict [v4 v5 proxy] tls_verifies_the_server);

async fn signed_requests_are_accepted(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    let keys = Credentials::new(ACCESS_KEY, SECRET_KEY);
    let mut receipts = Vec::new();
    for (builder, form) in [
        (site.client_builder(), SendForm::V2),
        (site.client_builder().encoding(Encoding::Json).namespace_v2("shop"), SendForm::V1),
        (site.client_builder().credentials(keys.security_token("令牌/+=")), SendForm::V2),
    ] {
        let client = builder.connect().await?;
        let producer = site.producer_on(&client).send_form(form).build().await?;
        let message = Message::new(&topic, noise(300)).tag("支付").property("Zz", "🚀 \"\\\n");
        receipts.extend(pipeline(&producer, vec![message.clone(); 2]).await?);
        receipts.push(producer.send(Message::new(&topic, "compressed ".repeat(999))).await?);
        let receipt = producer.send(message).await?;

        crate::support::join(&client, receipt.broker_address(), producer.group()).await?;
        let offset = receipt.queue_offset();
        let offsets = async || Ok(client.offsets(&topic, receipt.queue()).await?);
        until("the offset", offsets, |offsets| offsets.contains(&offset)).await?;
        let pulled = client.pull(&topic, receipt.queue(), offset, 1).await?;
        assert_eq!(pulled.messages[0].id(), receipt.id().as_str());
        receipts.push(receipt);
        producer.close().await?;
    }
    let messages = site.read(&topic, receipts.len()).await?;
    assert!(receipts.iter().all(|receipt| !stored(&messages, receipt).body.is_empty()));
    site.admin.delete_topic(&topic).await?;
    Ok(())
}

async fn a_wrong_key_is_denied_at_once(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    let message = || Message::new(&topic, "x");
    let anonymous = Client::builder(&site.name_server).transport(site.tap.clone());
    for builder in [
        anonymous,
        site.client_builder().credentials(Credentials::new("nobody", SECRET_KEY)),
        site.client_builder().credentials(Credentials::new(ACCESS_KEY, "wrong-secret")),
    ] {
        let client = builder.connect().await?;
        let producer = site.producer_on(&client).build().await?;
        let before = site.tap.sends().len();
        let error = refusal(&producer, message(), ErrorKind::Denied).await.to_string();
        assert!(site.tap.sends().len() <= before + 1);
        assert!(!error.contains("secret\"") && !error.contains(SECRET_KEY), "{error}");
        if site.server != Server::Proxy {
            assert_eq!(client.delete_topic(&topic).await.unwrap_err().kind(), ErrorKind::Denied);
        }

        client.set_credentials(Credentials::new(ACCESS_KEY, SECRET_KEY))?;
        producer.send(message()).await?;
    }
    site.read(&topic, 3).await.map(drop)
}

async fn credentials_rotate_between_accounts(site: Site) -> Result<()> {
    let (granted, other) = (site.topic().await?, site.topic().await?);
    let (user, secret) = (site.name("user"), "made-up-secret");
    let account = format!("-c {CLUSTER_NAME}");
    if site.server == Server::V4 {
        let rights = format!("-i DENY -u PUB|SUB -t {granted}=PUB");
        site.mqadmin(format!("updateAclConfig {account} -a {user} -s {secret} {rights}")).await?;
    } else {
        site.mqadmin(format!("createUser {account} -u {user} -p {secret}")).await?;
        let rights = format!("-r Topic:{granted} -a Pub -d Allow");
        site.mqadmin(format!("createAcl {account} -s User:{user} {rights}")).await?;
    }
    let producer = site.producer().await?;
    producer.send(Message::new(&other, "as the admin")).await?;

    producer.client().set_credentials(Credentials::new(user, secret))?;
    // 4.9 reads its account file again a moment after it changes.
    let send = async || Ok(producer.send(Message::new(&granted, "as the user")).await?);
    let receipt = until("the new account", send, |_| true).await?;
    // Being allowed to publish is enough for batches and heartbeats too.
    pipeline(&producer, vec![Message::new(&granted, "batched"); 2]).await?;
    crate::support::join(producer.client(), receipt.broker_address(), producer.group()).await?;
    refusal(&producer, Message::new(&other, "as the user"), ErrorKind::Denied).await;
    site.read(&granted, 3).await?;
    site.read(&other, 1).await.map(drop)
}

/// Sends one message over these TLS settings.
async fn send_over(site: &Site, topic: &str, tls: TlsBuilder) -> Result<()> {
    let client = site.client_builder().transport(tls.build()?).connect().await?;
    site.producer_on(&client).build().await?.send(Message::new(topic, "x")).await?;
    Ok(())
}

#[track_caller]
fn assert_unreachable(result: Result<()>, cause: &str) {
    let error: rktmq_producer::Error = result.unwrap_err().downcast().unwrap();
    assert_eq!(error.kind(), ErrorKind::NameServerUnreachable, "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}

async fn tls_verifies_the_server(site: Site) -> Result<()> {
    let (topic, files) = (site.topic().await?, site.certificates()?);
    let send = async |tls: TlsBuilder| send_over(&site, &topic, tls).await;
    let (ca, other_ca) = (read(&files.ca)?, read(&files.other_ca)?);
    send(Tls::builder().ca_pem(&*ca).server_name("localhost")).await?;
    send(Tls::builder().danger_skip_verification()).await?;

    assert_unreachable(send(Tls::builder().server_name("localhost")).await, "UnknownIssuer");
    let wrong_ca = Tls::builder().ca_pem(other_ca).server_name("localhost");
    assert_unreachable(send(wrong_ca).await, "UnknownIssuer");
    assert_unreachable(send(Tls::builder().ca_pem(ca)).await, "not valid for name");
    let plain = site.client_builder().transport(Tcp).connect().await;
    assert_unreachable(plain.map(drop).map_err(Into::into), "TLS");
    Ok(())
}

async fn tls_needs_a_client_certificate(site: Site) -> Result<()> {
    let (topic, files) = (site.topic().await?, site.certificates()?);
    let ca = read(&files.ca)?;
    let tls = || Tls::builder().ca_pem(&*ca).server_name("localhost");
    let known = tls().identity_pem(read(&files.client_cert)?, read(&files.client_key)?);
    send_over(&site, &topic, known).await?;
    assert_unreachable(send_over(&site, &topic, tls()).await, "Certificate");
    Ok(())
}
