//! The answers of several servers, of which some may have failed.

use crate::error::Error;
use crate::link::tasks::concurrently;

/// What several servers answered. One that fails does not hide the answers of the others, so
/// `items` is complete only if `errors` is empty.
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Listing<T> {
    /// What was found.
    pub items: Vec<T>,
    /// Each distinct failure.
    pub errors: Vec<Error>,
}

impl<T> Listing<T> {
    /// The items if nothing failed, and otherwise the first error.
    pub fn complete(self) -> Result<Vec<T>, Error> {
        self.errors.into_iter().next().map_or(Ok(self.items), Err)
    }

    /// Awaits the questions a few at a time, and keeps their order.
    pub(crate) async fn gather(questions: Vec<impl Future<Output = Result<T, Error>>>) -> Self {
        let mut listing = Self::default();
        for answer in concurrently(questions).await {
            match answer {
                Ok(item) => listing.items.push(item),
                Err(error) => listing.fail(error),
            }
        }
        listing
    }

    /// The queues of one broker tend to fail together, so a repeat is left out.
    pub(crate) fn fail(&mut self, error: Error) {
        let text = error.to_string();
        if self.errors.iter().all(|known| known.to_string() != text) {
            self.errors.push(error);
        }
    }

    /// Takes over the errors of `other`, and returns its items.
    pub(crate) fn absorb<U>(&mut self, other: Listing<U>) -> Vec<U> {
        for error in other.errors {
            self.fail(error);
        }
        other.items
    }
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { items: Vec::new(), errors: Vec::new() }
    }
}
