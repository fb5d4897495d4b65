//! Chat templates. Each has a process of its own, which is kept while the template is in use.

use crate::{ApiError, blocking, bulk, lock};
use pyrosome_chat::{Conversation, Prepared, Template};
use pyrosome_vocab::Vocabulary;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const MAX_KEPT: usize = 8;
const KEPT_IDLE: Duration = Duration::from_secs(300);

/// The most recently used comes first.
#[derive(Clone, Default)]
pub(crate) struct Templates(Arc<Mutex<Vec<Kept>>>);

/// Requests take turns at the process here, where a client that leaves gives up its place.
type Turn = Arc<tokio::sync::Mutex<Option<Template>>>;

/// Which of a model's processes does the work.
#[derive(Clone, Copy, PartialEq)]
struct Lane {
    for_tools: bool,
    /// Very large conversations have a process to themselves, so that they hold up no others.
    for_bulk: bool,
}

struct Kept {
    vocabulary: Arc<Vocabulary>,
    lane: Lane,
    turn: Turn,
    used: Instant,
}

impl Templates {
    fn turn(&self, vocabulary: &Arc<Vocabulary>, lane: Lane) -> Turn {
        let mut kept = lock(&self.0);
        let known = kept.iter().position(|kept| kept.lane == lane && kept.vocabulary == *vocabulary);
        let turn = known.map(|index| kept.remove(index).turn).unwrap_or_default();
        kept.insert(0, Kept { vocabulary: vocabulary.clone(), lane, turn: turn.clone(), used: Instant::now() });
        kept.truncate(MAX_KEPT);
        turn
    }

    pub async fn with<T: Send + 'static>(
        &self,
        vocabulary: &Arc<Vocabulary>,
        has_tools: bool,
        work: impl FnOnce(&Template) -> Result<T, pyrosome_chat::Error> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.in_lane(vocabulary, Lane { for_tools: has_tools, for_bulk: false }, work).await
    }

    async fn in_lane<T: Send + 'static>(
        &self,
        vocabulary: &Arc<Vocabulary>,
        mut lane: Lane,
        work: impl FnOnce(&Template) -> Result<T, pyrosome_chat::Error> + Send + 'static,
    ) -> Result<T, ApiError> {
        lane.for_tools &= vocabulary.tool_template.is_some();
        let start = if lane.for_tools { Template::for_tools } else { Template::new };
        let (mut slot, vocabulary) = (self.turn(vocabulary, lane).lock_owned().await, vocabulary.clone());
        blocking(move || {
            let template = slot.take().map_or_else(|| start(&vocabulary), Ok)?;
            Ok(work(slot.insert(template))?)
        })
        .await
    }

    pub async fn prepare(
        &self,
        vocabulary: &Arc<Vocabulary>,
        conversation: Box<Conversation>,
    ) -> Result<Prepared, ApiError> {
        bulk::refuse_past_limit(&conversation)?;
        let lane = Lane { for_tools: !conversation.tools.is_empty(), for_bulk: bulk::is_bulky(&conversation) };
        self.in_lane(vocabulary, lane, move |template| template.prepare(&conversation)).await
    }

    /// Runs for ever.
    pub async fn drop_idle(&self) {
        loop {
            tokio::time::sleep(KEPT_IDLE / 10).await;
            lock(&self.0).retain(|kept| kept.used.elapsed() < KEPT_IDLE);
        }
    }
}
