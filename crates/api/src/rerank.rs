//! Scores documents for a query, in the dialect that Jina, Cohere, llama.cpp and vLLM share.

use crate::embed::{AT_ONCE, MAX_INPUTS, as_trained, too_long};
use crate::fields::Field;
use crate::request::{TokenLimit, model_name};
use crate::routes::Routes;
use crate::{ApiError, App, blocking};
use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use pyrosome_cluster::{Demand, Error, Excess, Reranking, Session};
use pyrosome_engine::{CacheScope, Failure, Logprobs, Request, Sampling};
use pyrosome_vocab::Text;
use serde_json::{Value, json};

const EXAMPLE: &str = r#"{"model": "owner/model", "query": "Hello", "documents": ["Hello"]}"#;
/// The prompt on which Qwen3-Reranker was trained, around its instruction, query and document.
const QUESTION: [&str; 4] = [
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct provided. \
     Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: ",
    "\n<Query>: ",
    "\n<Document>:",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
];
const INSTRUCTION: &str = "Given a web search query, retrieve relevant passages that answer the query";
const ALTERNATIVES: usize = 20;

struct RerankRequest {
    model: String,
    query: String,
    instruction: String,
    documents: Vec<String>,
    top: usize,
    returns_documents: bool,
    /// If a pair may lose the end of its document: the most tokens of the pair, and of the document.
    limits: Option<[usize; 2]>,
    cache_scope: CacheScope,
}

/// What stands around each document.
struct Judge<'j> {
    session: &'j Session,
    request: &'j RerankRequest,
    reranking: Reranking,
    before: Vec<u32>,
    after: Vec<u32>,
    /// Yes and no.
    answers: Vec<u32>,
}

pub(crate) fn routes(routes: &mut Routes) {
    for path in ["/v1/rerank", "/v2/rerank", "/rerank"] {
        routes.post(path, EXAMPLE, read, rerank, "Documents in the order of their relevance to a query");
    }
}

fn read(app: &App, body: &Field) -> Result<RerankRequest, ApiError> {
    let given = body.get("documents");
    if !(1..=MAX_INPUTS).contains(&given.value.as_array().map_or(0, Vec::len)) {
        return Err(given.invalid(format!("must be a list of 1 to {MAX_INPUTS} texts")));
    }
    let text = |entry: &Field| Ok(entry.get("text").or(entry.clone()).required_text()?.to_owned());
    let count = |field: Field| Ok::<_, ApiError>(field.integer(1..=i64::MAX)?.map(|count| count as usize));
    let (of_pair, of_document) =
        (TokenLimit::read(body)?.map(|limit| limit.tokens), count(body.get("max_tokens_per_doc"))?);
    let truncates = body.get("truncate").is_true()? || of_pair.or(of_document).is_some();
    Ok(RerankRequest {
        model: model_name(body)?,
        query: body.get("query").required_text()?.to_owned(),
        instruction: body.get("instruction").text()?.unwrap_or(INSTRUCTION).to_owned(),
        documents: given.list()?.iter().map(text).collect::<Result<_, ApiError>>()?,
        top: count(body.get("top_n"))?.unwrap_or(usize::MAX),
        returns_documents: body.get("return_documents").is_true()?,
        limits: truncates.then(|| [of_pair, of_document].map(|limit| limit.unwrap_or(usize::MAX))),
        cache_scope: app.tenant.cache_scope(body.get("cache_salt").text()?.unwrap_or_default()),
    })
}

async fn rerank(app: App, request: RerankRequest) -> Result<Response, ApiError> {
    let model = app.name_or_default(&request.model)?;
    let session = app.open_exact(&model, Demand::default()).await?;
    let no_reranker = || ApiError::invalid(format!("{model} is no reranker; choose a cross-encoder or Qwen3-Reranker"));
    let reranking = session.abilities().reranking.ok_or_else(|| no_reranker().about("model"))?;
    let judge = Judge::new(&session, &request, reranking).await.map_err(|error| too_long(error, "query", &session))?;
    let score = async |index| {
        judge.score(index).await.map_err(|error| too_long(error, &format!("documents[{index}]"), &session))
    };
    let work = stream::iter(Vec::from_iter((0..request.documents.len()).map(score))).buffered(AT_ONCE);
    let (scores, counts): (Vec<f64>, Vec<usize>) = work.boxed().try_collect().await?;
    app.entry.note_prompt(counts.iter().sum());
    blocking(move || {
        let mut order = Vec::from_iter(0..scores.len());
        order.sort_by(|&one, &other| scores[other].total_cmp(&scores[one]));
        let result = |index: usize| {
            let mut result = json!({"index": index, "relevance_score": scores[index]});
            if request.returns_documents {
                result["document"] = json!({"text": request.documents[index]});
            }
            result
        };
        let (results, tokens) =
            (Value::from_iter(order.into_iter().take(request.top).map(result)), counts.iter().sum::<usize>());
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(Json(json!({"model": model, "object": "list", "usage": usage, "results": results})).into_response())
    })
    .await
}

fn sigmoid(logit: f32) -> f64 {
    1.0 / (1.0 + f64::from(-logit).exp())
}

impl<'j> Judge<'j> {
    async fn new(session: &'j Session, request: &'j RerankRequest, reranking: Reranking) -> Result<Self, Error> {
        let mut judge =
            Self { session, request, reranking, before: Vec::new(), after: Vec::new(), answers: Vec::new() };
        let (vocabulary, query) = (session.vocabulary(), as_trained(request.query.clone(), session));
        if reranking == Reranking::Pair {
            judge.after.clone_from(&vocabulary.text_end);
            judge.before = session.encode_text(&query, Excess::Refuse).await?;
            // RoBERTa and its kin have two separators between the halves.
            judge.before.extend(vocabulary.text_end.iter().filter(|&&token| vocabulary.bytes(token) == b"</s>"));
            return Ok(judge);
        }
        let encode =
            async |texts: &[(&str, bool)]| session.encode(&Text::from_iter(texts.to_vec()), Excess::Refuse).await;
        let [first, second, third, last] = QUESTION.map(|text| (text, false));
        judge.before = encode(&[first, (&request.instruction, true), second, (&query, true), third]).await?;
        judge.after = encode(&[last]).await?;
        judge.answers = [encode(&[("yes", true)]).await?, encode(&[("no", true)]).await?].concat();
        Ok(judge)
    }

    /// From 0 to 1, with the tokens that it took.
    async fn score(&self, index: usize) -> Result<(f64, usize), Error> {
        let Self { session, request, reranking, before, after, .. } = self;
        let (space, document) =
            (if *reranking == Reranking::Pair { "" } else { " " }, request.documents[index].clone());
        let excess = if request.limits.is_some() { Excess::DropEnd } else { Excess::Refuse };
        let document = as_trained(document, session);
        let mut tokens = session.encode(&Text::from_iter([(space, true), (&document, true)]), excess).await?;
        if let Some([of_pair, of_document]) = request.limits {
            let room = of_pair.min(session.status().context - usize::from(*reranking == Reranking::Question));
            tokens.truncate(room.saturating_sub(before.len() + after.len()).clamp(1, of_document));
        }
        let tokens = [&before[..], &tokens, after].concat();
        let count = tokens.len();
        let score = match reranking {
            Reranking::Question => sigmoid(self.odds(tokens).await?),
            Reranking::Pair => sigmoid(*session.embed(tokens).await?.first().ok_or(Failure::Empty)?),
            Reranking::PooledQuestion => f64::from(*session.embed(tokens).await?.first().ok_or(Failure::Empty)?),
        };
        Ok((score, count))
    }

    /// The logarithm of how much likelier yes is than no.
    async fn odds(&self, prompt: Vec<u32>) -> Result<f32, Error> {
        let [yes, no] = self.answers[..] else { return Err(Error::Prompt("yes and no are not one token each".into())) };
        let forced = async |token: u32| {
            let mut sampling = Sampling::default();
            (sampling.temperature, sampling.logit_bias, sampling.logprobs) =
                (0.0, vec![(token, 1e4)], Some(ALTERNATIVES));
            let mut request = Request::new(prompt.clone(), 1, Vec::new(), sampling);
            (request.cache_scope, request.saves_prompt) = (self.request.cache_scope, false);
            self.session.generate(request)?.next().await?.logprobs.ok_or(Error::from(Failure::Empty))
        };
        let Logprobs { chosen, top } = forced(yes).await?;
        match top.iter().find(|(token, _)| *token == no) {
            Some((_, of_no)) => Ok(chosen - of_no),
            None => Ok(chosen - forced(no).await?.chosen),
        }
    }
}
