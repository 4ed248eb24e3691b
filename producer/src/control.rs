//! Requests about a message that a broker already holds. They use the client's own connections.

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::header::{EndTransaction, RecallMessage};
use rktmq_protocol::{Frame, MessageId, RecallHandle, ResponseCode, sys_flag};

use crate::shared::Shared;
use crate::transaction_end::{TransactionEnd, TransactionState};

pub(crate) async fn recall(
    shared: &Shared,
    topic: &str,
    handle: &RecallHandle,
) -> Result<MessageId, Error> {
    let (route, holder) = (shared.client.route(topic).await?, handle.broker());
    let broker = route.master(holder).ok_or_else(|| {
        let text = format!("topic {topic} has no master {holder:?}, which holds the message");
        Error::new(ErrorKind::NoMaster, text)
    })?;
    let request = RecallMessage {
        producer_group: Some(shared.group.clone()),
        topic: topic.into(),
        recall_handle: handle.to_string(),
        broker_name: Some(holder.into()),
    };
    match shared.client.call(broker, &request).await {
        Ok(recalled) => Ok(recalled.message_id.as_str().into()),
        Err(error) if error.code() == Some(ResponseCode::REQUEST_CODE_NOT_SUPPORTED) => {
            Err(error.with_remedy("its release cannot recall messages, so upgrade it"))
        }
        Err(error) => Err(error),
    }
}

pub(crate) async fn end_transaction(
    shared: &Shared,
    mut end: TransactionEnd<'_>,
) -> Result<(), Error> {
    let interceptors = &shared.settings.interceptors;
    let mut remark: String = end.remark.clone();
    let allowed = interceptors.ask(|hook| hook.before_end(&end, &mut remark));
    end.remark = remark;
    let result = match allowed {
        Ok(()) => send_end(shared, &end).await,
        refused => refused,
    };
    interceptors.tell(|hook| hook.after_end(&end, result.as_ref().copied()));
    result
}

async fn send_end(shared: &Shared, end: &TransactionEnd<'_>) -> Result<(), Error> {
    let link = shared.client.link();
    let mut frame = Frame::request(&EndTransaction {
        producer_group: shared.wire_group.clone(),
        topic: Some(link.namespace().wrap(end.topic).into()),
        queue_offset: end.queue_offset,
        commit_log_offset: end.commit_log_offset,
        decision: match end.state {
            TransactionState::Commit => sys_flag::COMMIT,
            TransactionState::Rollback => sys_flag::ROLLBACK,
            TransactionState::Unknown => 0,
        },
        from_check: end.from_check,
        message_id: end.id.into(),
        transaction_id: end.transaction_id.map(Into::into),
        broker_name: end.broker_name.map(Into::into),
    });
    // The remark ends up as one line of the broker's log.
    frame.remark = end.remark.replace(char::is_control, " ").chars().take(1000).collect();
    if end.state == TransactionState::Unknown {
        frame = frame.oneway();
    }
    let response = link.request(end.broker, frame, link.deadline()).await?;
    match response.response_code() {
        ResponseCode::SUCCESS => Ok(()),
        _ => Err(Error::from_response(end.broker, &response)),
    }
}
