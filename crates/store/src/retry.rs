use std::time::Duration;

use crate::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// A hub that asks for a longer wait is left alone, and the user told.
pub(crate) const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(600);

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
pub(crate) struct Retries {
    failures: u32,
    attempts: u32,
}

impl Retries {
    /// For the first requests: a user with no network hears so after 8 s.
    pub(crate) fn brief() -> Self {
        Self { failures: 0, attempts: 6 }
    }

    /// For a download under way, which outlasts an outage of 45 s.
    pub(crate) fn patient() -> Self {
        Self { failures: 0, attempts: 9 }
    }

    /// Returns when the next attempt to get `what` is due, or with the error if there is to be none.
    pub(crate) async fn pause(&mut self, what: &str, failure: Failure) -> Result<(), Error> {
        let (cause, retry_after) = match failure {
            Failure::Final(error) => return Err(error),
            Failure::Passing { cause, retry_after } => (cause, retry_after),
        };
        let pause = retry_after.unwrap_or(LONGEST_PAUSE.min(FIRST_PAUSE * 2u32.pow(self.failures)));
        self.failures += 1;
        if pause > LONGEST_ASKED_PAUSE {
            return Err(Error::RateLimited { minutes: pause.as_secs().div_ceil(60) });
        }
        if self.failures == self.attempts {
            return Err(Error::Network { what: what.to_owned(), cause });
        }
        tokio::time::sleep(pause).await;
        Ok(())
    }
}
