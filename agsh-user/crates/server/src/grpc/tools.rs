//! The `agsh.v1.Tools` service.

use agsh_api::proto::tools_server::Tools;
use agsh_api::proto::{AcceptToolsRequest, ForgetToolsRequest, ListToolsRequest, ListToolsResponse, ToolServer};
use tonic::{Request, Response};

use crate::grpc::service::{RpcResult, Service, principal};

#[tonic::async_trait]
impl Tools for Service {
    async fn list(&self, request: Request<ListToolsRequest>) -> RpcResult<ListToolsResponse> {
        let servers = self.control.tool_servers(&principal(&request)?, &request.get_ref().user)?;
        Ok(Response::new(ListToolsResponse { servers }))
    }

    async fn accept(&self, request: Request<AcceptToolsRequest>) -> RpcResult<ToolServer> {
        let AcceptToolsRequest { user, change_id } = request.get_ref();
        Ok(Response::new(self.control.accept_tools(&principal(&request)?, user, change_id).await?))
    }

    async fn forget(&self, request: Request<ForgetToolsRequest>) -> RpcResult<ListToolsResponse> {
        let ForgetToolsRequest { user, server } = request.get_ref();
        Ok(Response::new(ListToolsResponse {
            servers: self.control.forget_tools(&principal(&request)?, user, server).await?,
        }))
    }
}
