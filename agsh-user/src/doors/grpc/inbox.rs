//! `agsh.v1.Inbox`

use tonic::{Request, Response};

use super::{Answer, Items, person, streamed};
use crate::broker::control::Control;
use crate::proto::{
    AcknowledgeRequest, AcknowledgeResponse, ChangeSendersRequest, InboxMessage, ListSendersRequest, ReadInboxRequest,
    Receipt, SendRequest, Senders, inbox_server::Inbox,
};

#[tonic::async_trait]
impl Inbox for Control {
    type ReadStream = Items<InboxMessage>;

    async fn read(&self, request: Request<ReadInboxRequest>) -> Answer<Self::ReadStream> {
        Ok(streamed(self.inbox(&person(&request)?, request.get_ref().follow)?))
    }

    async fn acknowledge(&self, request: Request<AcknowledgeRequest>) -> Answer<AcknowledgeResponse> {
        self.acknowledge(&person(&request)?, &request.get_ref().ids).await?;
        Ok(Response::new(AcknowledgeResponse {}))
    }

    async fn send(&self, request: Request<SendRequest>) -> Answer<Receipt> {
        Ok(Response::new(self.send_to_run(&person(&request)?, request.into_inner()).await?))
    }

    async fn list_senders(&self, request: Request<ListSendersRequest>) -> Answer<Senders> {
        Ok(Response::new(self.senders(&person(&request)?)?))
    }

    async fn change_senders(&self, request: Request<ChangeSendersRequest>) -> Answer<Senders> {
        Ok(Response::new(self.change_senders(&person(&request)?, request.into_inner()).await?))
    }
}
