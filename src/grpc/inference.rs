//! The methods of `slabserve.v1.Inference`.

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status};

use super::convert::{count, prompt_and_options};
use super::proto::{self, inference_server};
use crate::request::Prompt;
use crate::service::{Gate, Reply};

pub struct Inference(pub Gate);

#[tonic::async_trait]
impl inference_server::Inference for Inference {
    async fn generate(
        &self,
        request: Request<proto::GenerateRequest>,
    ) -> Result<Response<proto::GenerateResponse>, Status> {
        let completion = self.start(request.into_inner()).await?.complete().await?;
        Ok(Response::new(completion.into()))
    }

    type GenerateStreamStream = BoxStream<'static, Result<proto::GenerateResponse, Status>>;

    async fn generate_stream(
        &self,
        request: Request<proto::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStreamStream>, Status> {
        let reply = self.start(request.into_inner()).await?;
        Ok(Response::new(reply.map(proto::GenerateResponse::try_from).boxed()))
    }

    async fn tokenize(
        &self,
        request: Request<proto::TokenizeRequest>,
    ) -> Result<Response<proto::TokenizeResponse>, Status> {
        let proto::TokenizeRequest { text, add_special_tokens } = request.into_inner();
        let token_ids = self.0.service()?.tokenize(text, add_special_tokens).await?;
        Ok(Response::new(proto::TokenizeResponse { token_ids }))
    }

    async fn detokenize(
        &self,
        request: Request<proto::DetokenizeRequest>,
    ) -> Result<Response<proto::DetokenizeResponse>, Status> {
        let text = self.0.service()?.detokenize(request.into_inner().token_ids).await?;
        Ok(Response::new(proto::DetokenizeResponse { text }))
    }

    async fn get_model(
        &self,
        _: Request<proto::GetModelRequest>,
    ) -> Result<Response<proto::GetModelResponse>, Status> {
        let service = self.0.service()?;
        Ok(Response::new(proto::GetModelResponse {
            name: service.model_name().to_owned(),
            vocab_size: count(service.limits().vocab_size),
            max_sequence_tokens: count(service.limits().max_sequence_tokens),
        }))
    }
}

impl Inference {
    async fn start(&self, request: proto::GenerateRequest) -> Result<Reply, Status> {
        let service = self.0.service()?;
        let (prompt, options) = prompt_and_options(request)?;
        let field = if matches!(prompt, Prompt::Tokens(_)) { "prompt_ids" } else { "prompt" };
        let reply = service.generate(prompt, &options).await;
        Ok(reply.map_err(|failure| failure.rename_field("prompt", field))?)
    }
}
