//! The methods of `slabserve.v1.Inference`.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status};

use super::deadline::{Deadline, until_the_end};
use super::proto::{self, inference_server};
use super::replies::{chunk, count, status, whole};
use super::requests::{field_names, prompt_and_options};
use crate::request::{Failure, Prompt, Task};
use crate::service::{Caller, ModelRegistry, ModelSpec, Reply, Service};

pub struct Inference(pub Arc<ModelRegistry>);

#[tonic::async_trait]
impl inference_server::Inference for Inference {
    async fn generate(
        &self,
        request: Request<proto::GenerateRequest>,
    ) -> Result<Response<proto::GenerateResponse>, Status> {
        let replies = self.start(request).await.map_err(status)?;
        Ok(Response::new(whole(Reply::complete_all(replies).await.map_err(status)?)))
    }

    type GenerateStreamStream = BoxStream<'static, Result<proto::GenerateResponse, Status>>;

    async fn generate_stream(
        &self,
        request: Request<proto::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStreamStream>, Status> {
        let deadline = request.extensions().get::<Deadline>().copied();
        let replies = self.start(request).await.map_err(status)?;
        let chunks = Reply::interleave(replies).map(|(index, event)| chunk(index, event));
        Ok(Response::new(match deadline {
            Some(deadline) => until_the_end(deadline, chunks).boxed(),
            None => chunks.boxed(),
        }))
    }

    async fn apply_template(
        &self,
        request: Request<proto::GenerateRequest>,
    ) -> Result<Response<proto::ApplyTemplateResponse>, Status> {
        let model =
            self.resolve(&request, request.get_ref().model.as_deref(), Some(Task::Generate));
        let (caller, service) = model.await.map_err(status)?;
        let (Prompt::Chat(chat), _) = prompt_and_options(request.into_inner()).map_err(status)?
        else {
            return Err(status(Failure::invalid("messages", "must be set")));
        };
        Ok(Response::new(proto::ApplyTemplateResponse {
            prompt: service.render(&caller, chat).await.map_err(status)?,
        }))
    }

    async fn embed(
        &self,
        request: Request<proto::EmbedRequest>,
    ) -> Result<Response<proto::EmbedResponse>, Status> {
        let model = self.resolve(&request, request.get_ref().model.as_deref(), Some(Task::Embed));
        let (caller, service) = model.await.map_err(status)?;
        let request = request.into_inner().try_into().map_err(status)?;
        Ok(Response::new(service.embed(&caller, request).await.map_err(status)?.into()))
    }

    async fn rerank(
        &self,
        request: Request<proto::RerankRequest>,
    ) -> Result<Response<proto::RerankResponse>, Status> {
        let model = self.resolve(&request, request.get_ref().model.as_deref(), Some(Task::Score));
        let (caller, service) = model.await.map_err(status)?;
        let ranked = service.rerank(&caller, request.into_inner().into()).await;
        Ok(Response::new(ranked.map_err(status)?.into()))
    }

    async fn tokenize(
        &self,
        request: Request<proto::TokenizeRequest>,
    ) -> Result<Response<proto::TokenizeResponse>, Status> {
        let model = self.resolve(&request, request.get_ref().model.as_deref(), None);
        let (caller, service) = model.await.map_err(status)?;
        let proto::TokenizeRequest { text, add_special_tokens, .. } = request.into_inner();
        let token_ids =
            service.tokenize(&caller, text, add_special_tokens).await.map_err(status)?;
        Ok(Response::new(proto::TokenizeResponse { token_ids }))
    }

    async fn detokenize(
        &self,
        request: Request<proto::DetokenizeRequest>,
    ) -> Result<Response<proto::DetokenizeResponse>, Status> {
        let model = self.resolve(&request, request.get_ref().model.as_deref(), None);
        let (caller, service) = model.await.map_err(status)?;
        let text =
            service.detokenize(&caller, request.into_inner().token_ids).await.map_err(status)?;
        Ok(Response::new(proto::DetokenizeResponse { text }))
    }

    async fn get_model(
        &self,
        request: Request<proto::GetModelRequest>,
    ) -> Result<Response<proto::GetModelResponse>, Status> {
        let caller = super::caller(&request).map_err(status)?;
        let spec = self.0.describe(&caller, request.get_ref().model.as_deref()).map_err(status)?;
        let specs = self.0.specs().map_err(status)?;
        let own_name =
            |spec: &Arc<ModelSpec>| spec.names_for(&caller).find(|it| **it == spec.name).cloned();
        Ok(Response::new(proto::GetModelResponse {
            name: spec.name.clone(),
            adapters: spec.names_for(&caller).filter(|it| **it != spec.name).cloned().collect(),
            vocab_size: count(spec.limits.vocab_size),
            max_sequence_tokens: count(spec.limits.max_sequence_tokens),
            task: spec.task_name().into(),
            models: specs.iter().filter_map(own_name).collect(),
        }))
    }
}

impl Inference {
    async fn resolve<T: Sync>(
        &self,
        request: &Request<T>,
        model: Option<&str>,
        task: Option<Task>,
    ) -> Result<(Caller, Service), Failure> {
        let caller = super::caller(request)?;
        let service = self.0.resolve(&caller, model, task).await?;
        Ok((caller, service))
    }

    async fn start(&self, request: Request<proto::GenerateRequest>) -> Result<Vec<Reply>, Failure> {
        let model =
            self.resolve(&request, request.get_ref().model.as_deref(), Some(Task::Generate));
        let ((caller, service), request) = (model.await?, request.into_inner());
        let names = field_names(&request);
        let (prompt, options) = prompt_and_options(request)?;
        service.generate_all(&caller, vec![prompt], &options).await.map_err(|failure| {
            names.iter().fold(failure, |failure, (ours, theirs)| failure.rename_field(ours, theirs))
        })
    }
}
