//! Constrained decoding: which tokens a request's grammar allows next.
//!
//! Each constrained request has a thread, which compiles the grammar and then works out every mask while the model
//! runs the step. So a slow grammar delays only its own request, but that large ones are compiled in turn.

use crate::{Failure, Request};
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{CancellationHandle, Logger, Matcher, ParserFactory};
use serde::{Deserialize, Serialize};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

/// For compiling a grammar, and for each mask.
const DEADLINE: Duration = Duration::from_secs(20);
/// Threads that outlast their requests count too, since compiling cannot be interrupted.
const MAX_THREADS: usize = 2 * crate::MAX_REQUESTS;
/// The compiler recurses along references, and an overflow would end the runner. Untouched pages cost nothing.
const STACK_BYTES: usize = 256 << 20;
/// Compiling takes some hundred times a grammar's size in memory.
const LARGE_GRAMMAR_BYTES: usize = 64 << 10;
const MAX_MESSAGE_CHARS: usize = 600;

/// One bit per token of the model.
pub(crate) type Mask = SimpleVob;

/// What a grammar needs to know of the tokenizer.
#[derive(Debug, Serialize, Deserialize)]
pub struct TokenTable {
    /// The bytes of each token, and whether it is special. Text in a grammar never matches a special token.
    pub tokens: Vec<(Vec<u8>, bool)>,
    pub end_tokens: Vec<u32>,
}

impl TokenTable {
    /// `vocabulary` is the model's, which may be padded beyond the tokenizer's.
    fn factory(&self, vocabulary: usize) -> Result<ParserFactory, String> {
        let &first_end = self.end_tokens.first().ok_or("the model has no end token")?;
        let word = |token: usize| match self.tokens.get(token) {
            Some((bytes, special)) if *special || self.end_tokens.contains(&(token as u32)) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], &bytes[..]].concat()
            }
            Some((bytes, _)) if bytes.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER) => bytes.clone(),
            _ => Vec::new(),
        };
        let words: Vec<_> = (0..vocabulary).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, first_end), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&self.end_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        // The defaults keep a mask within milliseconds, by failing its request. Here it only has to wait.
        (limits.max_items_in_row, limits.step_max_items, limits.step_lexer_fuel) = (20_000, 2_000_000, 5_000_000);
        limits.verbose_errors = false;
        Ok(factory)
    }
}

/// Compiles grammars for one model. The first one builds the token trie that all share.
pub(crate) struct Grammars {
    token_table: TokenTable,
    vocabulary: usize,
    factory: OnceLock<Result<ParserFactory, String>>,
    /// Held while a large grammar is compiled.
    turn: Mutex<()>,
}

impl Grammars {
    pub fn new(mut token_table: TokenTable, vocabulary: usize) -> Arc<Self> {
        token_table.end_tokens.retain(|&token| (token as usize) < vocabulary);
        Arc::new(Self { token_table, vocabulary, factory: OnceLock::new(), turn: Mutex::new(()) })
    }

    /// Takes the request's grammar, and starts on the mask that follows its answer so far.
    pub fn constrain(self: &Arc<Self>, request: &mut Request) -> Result<Constraint, Failure> {
        if Arc::strong_count(self) > MAX_THREADS {
            return Err(Failure::Overloaded(crate::MAX_REQUESTS));
        }
        // A complete grammar allows nothing else, so these end even an answer that was told to ignore them.
        request.end_tokens.extend(&self.token_table.end_tokens);
        let (grammar, answer) = (request.grammar.take().unwrap_or_default(), request.answer().to_vec());
        let ((tokens, chosen), (results, masks)) = (mpsc::sync_channel(1), mpsc::sync_channel(1));
        let (grammars, interrupt) = (self.clone(), Arc::default());
        let waiting = Arc::downgrade(&interrupt);
        let follow = move || {
            if let Err(cause) = grammars.follow(grammar, &answer, &waiting, &chosen, &results) {
                let _ = results.send(Err(cause));
            }
        };
        let thread = std::thread::Builder::new().name("grammar".to_owned()).stack_size(STACK_BYTES);
        thread.spawn(follow).map_err(|_| Failure::Overloaded(crate::MAX_REQUESTS))?;
        Ok(Constraint { tokens, masks, mask: None, deadline: Instant::now() + DEADLINE, _interrupt: interrupt })
    }

    /// Gives a mask for every token that is chosen, until the request ends.
    fn follow(
        &self,
        grammar: String,
        answer: &[u32],
        waiting: &Weak<Interrupt>,
        chosen: &Receiver<u32>,
        results: &SyncSender<Result<Mask, String>>,
    ) -> Result<(), String> {
        let factory = self.factory.get_or_init(|| self.token_table.factory(self.vocabulary)).as_ref()?;
        let is_large = grammar.len() > LARGE_GRAMMAR_BYTES;
        let turn = is_large.then(|| self.turn.lock().unwrap_or_else(PoisonError::into_inner));
        if waiting.strong_count() == 0 {
            return Ok(());
        }
        let mut limits = factory.limits().clone();
        // The size of what was made from schemas has been bounded. A few lines of a client's own Lark can be vast.
        if !grammar.contains("%lark {") {
            limits.initial_lexer_fuel = 10_000_000;
        }
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(grammar));
        let parser = factory.create_parser_from_init_ext(grammar, Logger::new(0, 0), Default::default(), limits);
        let mut matcher = Matcher::new(parser).into_cancellable();
        drop(turn);
        if waiting.upgrade().map(|interrupt| interrupt.0.set(matcher.cancellation_handle())).is_none() {
            return Ok(());
        }
        matcher.consume_tokens(answer).map_err(|error| error.to_string())?;
        loop {
            let mask = matcher.compute_mask_or_eos().map_err(|error| error.to_string())?;
            let Some(token) = results.send(Ok(mask)).ok().and_then(|()| chosen.recv().ok()) else { return Ok(()) };
            matcher.consume_token(token).map_err(|error| error.to_string())?;
        }
    }
}

/// Stops the work on a mask when it is dropped.
#[derive(Default)]
struct Interrupt(OnceLock<Option<CancellationHandle>>);

impl Drop for Interrupt {
    fn drop(&mut self) {
        self.0.get().into_iter().flatten().for_each(CancellationHandle::cancel);
    }
}

/// One request's place in its grammar. Dropping it ends the thread.
pub(crate) struct Constraint {
    tokens: SyncSender<u32>,
    masks: Receiver<Result<Mask, String>>,
    mask: Option<Mask>,
    deadline: Instant,
    _interrupt: Arc<Interrupt>,
}

impl Constraint {
    /// The tokens that may come next, if they are known within `wait`.
    pub fn mask(&mut self, wait: Duration) -> Result<Option<&Mask>, Failure> {
        if self.mask.is_none() {
            self.mask = match self.masks.recv_timeout(wait.min(DEADLINE)) {
                Ok(mask) => Some(mask.map_err(|cause| refusal(&cause))?),
                Err(RecvTimeoutError::Timeout) if Instant::now() < self.deadline => None,
                Err(RecvTimeoutError::Timeout) => {
                    return Err(refusal(&format!("it takes more than {} s", DEADLINE.as_secs())));
                }
                Err(RecvTimeoutError::Disconnected) => return Err(refusal("its compiler crashed")),
            };
        }
        Ok(self.mask.as_ref())
    }

    /// Moves past a token that the mask allowed.
    pub fn advance(&mut self, token: u32) {
        (self.mask, self.deadline) = (None, Instant::now() + DEADLINE);
        // A thread that has ended shows in the next mask.
        let _ = self.tokens.try_send(token);
    }
}

/// llguidance follows the cause with an excerpt of the grammar, which the client did not write. At some of its limits
/// it panics.
fn refusal(cause: &str) -> Failure {
    let cause = if cause.starts_with("panic") { "it is too large or intricate" } else { cause };
    Failure::Grammar(cause.lines().next().unwrap_or_default().chars().take(MAX_MESSAGE_CHARS).collect())
}
