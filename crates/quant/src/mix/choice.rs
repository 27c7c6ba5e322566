//! What a policy of dtypes, such as a quantisation mix, decides for a store.

use tensorferry_store::{DType, Notice};

/// A dtype for each tensor of a store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DTypeChoice {
    /// One for each tensor, in the store's order. `None` leaves a tensor as it is.
    pub dtypes: Vec<Option<DType>>,
    /// What the user should know of the choice.
    pub notices: Vec<Notice>,
}

impl DTypeChoice {
    /// A choice with nothing to report yet.
    pub fn new(dtypes: Vec<Option<DType>>) -> Self {
        Self { dtypes, notices: Vec::new() }
    }

    /// Adds to [`notices`](Self::notices).
    #[must_use]
    pub fn with_notices(mut self, notices: impl IntoIterator<Item = Notice>) -> Self {
        self.notices.extend(notices);
        self
    }
}
