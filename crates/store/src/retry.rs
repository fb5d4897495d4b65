use std::time::Duration;

use crate::Error;

const MAX_ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Why one attempt at a request failed.
pub(crate) enum Failure {
    Final(Error),
    Passing { cause: String, retry_after: Option<Duration> },
}

impl Failure {
    pub(crate) fn passing(cause: impl Into<String>) -> Self {
        Self::Passing { cause: cause.into(), retry_after: None }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        Self::passing(root_cause(&error))
    }
}

/// The outer layers of a request's error only repeat its URL, which may be a signed one.
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Counts failures in a row.
#[derive(Default)]
pub(crate) struct Retries {
    failures: u32,
}

impl Retries {
    /// Returns when the next attempt to get `what` is due, or with the error if there is to be none.
    pub(crate) async fn pause(&mut self, what: &str, failure: Failure) -> Result<(), Error> {
        let (cause, retry_after) = match failure {
            Failure::Final(error) => return Err(error),
            Failure::Passing { cause, retry_after } => (cause, retry_after),
        };
        let pause = retry_after.unwrap_or(FIRST_PAUSE * 2u32.pow(self.failures));
        self.failures += 1;
        if self.failures == MAX_ATTEMPTS {
            return Err(Error::Network { what: what.to_owned(), cause });
        }
        tokio::time::sleep(pause.min(LONGEST_PAUSE)).await;
        Ok(())
    }
}
